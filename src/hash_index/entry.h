// What a hash index holds for each key: some bits of its hash, and a payload of a tuple id and one
// byte, which the index stores and compares but never follows.
#pragma once

#include "keys/hash_sort.h"

namespace advisory_ingest {

// Enough that a miss rarely finds an entry, up to billions of keys.
inline constexpr int hash_bits = 40;
using Hash = uint64; // below hash_end
inline constexpr Hash hash_end = Hash{1} << hash_bits;

// Which of that many equal parts of the range a hash falls into.
inline uint32 scale(Hash hash, uint32 parts) {
    constexpr int low_bits = 20; // in two halves, so that no product overflows
    return ((hash >> low_bits) * parts + ((hash % (1 << low_bits) * parts) >> low_bits)) >>
           (hash_bits - low_bits);
}

inline Hash shorten_hash(uint64 full) {
    return full >> (64 - hash_bits);
}

#pragma pack(push, 4)
class Entry {
public:
    Entry() = default;
    Entry(Hash hash, const ItemPointerData &row, size_t position)
        : bits_(hash << 24 | uint64{row.ip_posid} << 8 | position),
          block_(ItemPointerGetBlockNumberNoCheck(&row)) {}

    Hash hash() const { return bits_ >> 24; }
    size_t position() const { return bits_ & 0xff; }
    BlockNumber block() const { return block_; }
    ItemPointerData row() const {
        ItemPointerData row;
        ItemPointerSet(&row, block_, static_cast<OffsetNumber>(bits_ >> 8));
        return row;
    }

    // Orders by hash first.
    auto operator<=>(const Entry &) const = default;

private:
    uint64 bits_;
    BlockNumber block_;
};
#pragma pack(pop)

static_assert(sizeof(Entry) == 12 && hash_bits + 24 == 64);

// The place of the first entry whose hash is not lower. The hashes are in order, and spread evenly
// from start to end, so a guess lands within a few cache lines.
inline size_t first_at_or_after(std::span<const Entry> entries, Hash hash, Hash start, Hash end) {
    if (hash <= start)
        return 0;
    size_t at = std::min<size_t>(entries.size(),
                                 (hash - start) * entries.size() / std::max<Hash>(1, end - start));
    while (at > 0 && entries[at - 1].hash() >= hash)
        at--;
    while (at < entries.size() && entries[at].hash() < hash)
        at++;
    return at;
}

template <typename T>
void sort_by_hash(std::span<T> items) {
    sort_by_hash(items, hash_bits);
}

} // namespace advisory_ingest
