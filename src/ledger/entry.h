// What the ledger's index holds for each key: some bits of its hash, and its place in the key log.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// Enough that a miss rarely has to read the log, up to billions of keys.
inline constexpr int hash_bits = 40;
using Hash = uint64; // below 1 << hash_bits

inline Hash shorten_hash(uint64 full) {
    return full >> (64 - hash_bits);
}

inline constexpr size_t max_keys_per_row = 256;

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

// Sorts things whose order begins with their hash(), of which only the last bits differ. Hashes are
// spread evenly, which makes this several times faster than comparing; it can also be cancelled.
template <typename T>
// NOLINTNEXTLINE(misc-no-recursion): each level uses up bits.
void sort_by_hash(std::span<T> items, std::span<T> spare, int bits) {
    constexpr size_t few = 24;
    if (items.size() <= few || bits == 0) {
        std::sort(items.begin(), items.end());
        return;
    }
    CHECK_FOR_INTERRUPTS();
    constexpr int max_digit_bits = 11;
    const int digit_bits =
        std::min({max_digit_bits, bits, static_cast<int>(std::bit_width(items.size()))});
    const size_t digits = size_t{1} << digit_bits;
    bits -= digit_bits;
    const auto digit = [&](const T &item) { return (item.hash() >> bits) & (digits - 1); };

    std::array<uint32, (1 << max_digit_bits) + 1> next;
    std::fill_n(next.begin(), digits + 1, 0);
    for (const T &item : items)
        next[digit(item) + 1]++;
    const bool nearly_sorted = *std::max_element(next.begin(), next.begin() + digits + 1) <= few;
    std::partial_sum(next.begin(), next.begin() + digits, next.begin());
    for (const T &item : items)
        spare[next[digit(item)]++] = item;

    if (nearly_sorted) {
        for (size_t i = 0; i < items.size(); i++) {
            size_t place = i;
            for (; place > 0 && spare[i] < items[place - 1]; place--)
                items[place] = items[place - 1];
            items[place] = spare[i];
        }
        return;
    }
    std::copy_n(spare.begin(), items.size(), items.begin());
    for (size_t i = 0, start = 0; i < digits; start = next[i++])
        sort_by_hash(items.subspan(start, next[i] - start), spare, bits);
}

template <typename T>
void sort_by_hash(std::span<T> items) {
    if (items.size() < 2)
        return;
    const std::span<T> spare = allocate<T>(items.size());
    sort_by_hash(items, spare, hash_bits);
    pfree(spare.data());
}

} // namespace advisory_ingest
