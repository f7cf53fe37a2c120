// A Bloom filter with each hash's bits in one word, so that a test costs one cache line.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Words is an array or a span of fewer than 2^32 uint64s.
template <typename Words, int bits_per_hash>
struct BloomFilter {
    Words words;

    void clear() { std::ranges::fill(words, 0); }
    void add(uint64 hash) { words[word(hash)] |= bits(hash); }
    bool may_contain(uint64 hash) const { return (words[word(hash)] & bits(hash)) == bits(hash); }

private:
    // The hashes may all begin alike; multiplying spreads the bits in which they differ.
    size_t word(uint64 hash) const {
        return (hash * 0x9E3779B97F4A7C15 >> 32) * words.size() >> 32;
    }
    static uint64 bits(uint64 hash) {
        uint64 bits = 0;
        for (int i = 0; i < bits_per_hash; i++)
            bits |= uint64{1} << (hash >> 6 * i & 63);
        return bits;
    }
};

} // namespace advisory_ingest
