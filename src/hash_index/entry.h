// What a hash index holds for each key: some bits of its hash, and a payload of a tuple id and one
// byte, which the index stores and compares but never follows.
#pragma once

#include "keys/hash_sort.h"

namespace advisory_ingest {

// Enough that a miss rarely finds an entry, up to billions of keys.
inline constexpr int hash_bits = 40;
using Hash = uint64; // below 1 << hash_bits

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

template <typename T>
void sort_by_hash(std::span<T> items) {
    sort_by_hash(items, hash_bits);
}

} // namespace advisory_ingest
