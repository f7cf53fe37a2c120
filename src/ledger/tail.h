// The tail of a ledger's index: the entries that are in no run yet, in an unlogged hash index.
//
// Each entry carries the parity of its epoch, so that a seal can tell its own entries from those
// that writers add meanwhile. No more than two epochs are ever there at once.
#pragma once

#include "hash_index/hash_index.h"

namespace advisory_ingest {

class Tail {
public:
    explicit Tail(Relation pages) : index_(pages) {}

    HashIndex &index() { return index_; }
    const HashIndex &index() const { return index_; }

    // As they are stored for that epoch.
    static ItemPointerData tagged(ItemPointerData row, uint64 epoch) {
        row.ip_posid = (row.ip_posid & ~odd_epoch) | (epoch % 2 == 1 ? odd_epoch : 0);
        return row;
    }
    static Entry tagged(const Entry &entry, uint64 epoch) {
        return {entry.hash(), tagged(entry.row(), epoch), entry.position()};
    }
    static Entry untagged(const Entry &entry) { return tagged(entry, 0); }

    // The hashes are distinct and in order, and so the entries come in order too.
    void find(std::span<const Hash> hashes, Vector<Entry> &found) const;
    // No fewer than there are entries.
    uint64 count() const;

    // These deal with the group of that hash, and return the start of the next one.

    // Replaces the entries by the epoch's from that hash on, in order.
    Hash read(Hash hash, uint64 epoch, Vector<Entry> &entries) const;
    // Adds the size of the group to visited.
    Hash remove_epoch(Hash hash, uint64 epoch, size_t &visited) const;
    template <typename IsUseless>
    Hash remove_if(Hash hash, IsUseless is_useless) const {
        return index_.visit_group(hash, exclusive, [&](const Group &group) {
            group.remove_if([&](const Entry &entry) { return is_useless(untagged(entry)); });
        });
    }

private:
    static constexpr OffsetNumber odd_epoch = 0x8000;
    static_assert(MaxOffsetNumber < odd_epoch);

    HashIndex index_;
};

} // namespace advisory_ingest
