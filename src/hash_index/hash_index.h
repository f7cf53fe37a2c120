// An unlogged index from a hash to the places that may hold its key.
//
// A hit must be confirmed at that place, so a stale or repeated entry does no harm. Only a missing
// entry could admit a duplicate.
#pragma once

#include "hash_index/group.h"

namespace advisory_ingest {

// Whether an item's hash differs from the one before.
template <typename Item>
bool starts_run(std::span<const Item> items, size_t i) {
    return i == 0 || items[i].hash() != items[i - 1].hash();
}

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
    bool is_complete_for(const IndexSource &source) const {
        return meta_.state == IndexState::complete && meta_.source == source;
    }
    // Drops all entries and draws a new seed. The index must not be started from this source, which
    // also keeps everybody else out of its groups.
    void start_over(const IndexSource &source);

    // For items in the order of their hash(): calls after_item(index) once it has appended that
    // item's entries to found, which for equal hashes it does once. It runs under a buffer lock.
    template <typename Item, typename AfterItem>
    void find(std::span<const Item> items, Vector<Entry> &found, AfterItem after_item) const {
        for (size_t i = 0; i < items.size();) {
            const Group group = lock_group(items[i].hash(), share);
            for (const Hash end = group.head().end(); i < items.size() && items[i].hash() < end;
                 i++) {
                if (group.may_contain(items[i].hash()) && starts_run(items, i))
                    group.find(items[i].hash(), found);
                after_item(i);
            }
            group.release();
        }
    }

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

private:
    struct Shortcuts;
    Shortcuts &shortcuts() const;

    IndexPages pages_;
    MetaPage meta_;
};

} // namespace advisory_ingest
