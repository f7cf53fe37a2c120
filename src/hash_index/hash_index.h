// An unlogged index from a hash to the places that may hold its key.
//
// A hit must be confirmed at that place, so a stale or repeated entry does no harm. Only a missing
// entry could admit a duplicate.
#pragma once

#include "hash_index/group.h"

namespace advisory_ingest {

class HashIndex {
public:
    // Reads the metapage. The caller holds a lock on the index.
    explicit HashIndex(Relation index) : pages_(index), meta_(pages_.read_meta()) {}
    // With a copy of the metapage from any time since the index was last started over.
    HashIndex(Relation index, const MetaPage &meta) : pages_(index), meta_(meta) {}

    const IndexPages &pages() const { return pages_; }
    const MetaPage &meta() const { return meta_; }
    void reread_meta() { meta_ = pages_.read_meta(); }

    bool is_started_from(const IndexSource &source) const { return meta_.is_started_from(source); }
    // Drops all entries and draws a new seed. The index must not be started from this source, which
    // also keeps everybody else out of its groups.
    void start_over(const IndexSource &source);

    // Appends the entries of those hashes, which are distinct and in order.
    void find(std::span<const Hash> hashes, Vector<Entry> &found) const;

    // The entries are in the order of their hashes. make_room(group) can spare a full one its
    // split.
    template <typename MakeRoom>
    void add(std::span<const Entry> entries, MakeRoom make_room) const {
        while (!entries.empty()) {
            const Group group = lock_group(entries.front().hash(), exclusive);
            const std::span own(
                entries.begin(),
                std::ranges::lower_bound(entries, group.head().end(), {}, &Entry::hash));
            if (!group.has_room_for(own.size()))
                make_room(group);
            entries = entries.subspan(group.add_or_split(own));
            group.release();
        }
    }
    void add(std::span<const Entry> entries) const {
        add(entries, [](const Group &) {});
    }

    Group lock_group(Hash hash, int mode) const;
    // Calls visit(Group) for the group of that hash, under its lock. Returns the next group's
    // start.
    template <typename Visit>
    Hash visit_group(Hash hash, int mode, Visit visit) const {
        const Group group = lock_group(hash, mode);
        visit(group);
        const Hash end = group.head().end();
        group.release();
        return end;
    }

private:
    struct Shortcuts;
    Shortcuts &shortcuts() const;

    IndexPages pages_;
    MetaPage meta_;
};

} // namespace advisory_ingest
