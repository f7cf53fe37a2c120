// A radix sort for things that are ordered by a hash.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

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
void sort_by_hash(std::span<T> items, int bits) {
    if (items.size() < 2)
        return;
    const std::span<T> spare = allocate<T>(items.size());
    sort_by_hash(items, spare, bits);
    pfree(spare.data());
}

} // namespace advisory_ingest
