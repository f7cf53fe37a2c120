// A set of block numbers in a fixed space. When that runs out, the set grows into a superset.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

struct BlockRange {
    BlockNumber first;
    BlockNumber end;

    BlockNumber size() const { return end - first; }
};

class BlockSet {
public:
    static constexpr size_t capacity = 120;

    bool is_plausible() const { return count_ <= capacity; }
    uint64 size() const;
    bool is_nearly_full() const { return count_ >= capacity - capacity / 8; }
    // The least member from that block on; InvalidBlockNumber if there is none.
    BlockNumber next(BlockNumber from) const;
    bool contains(BlockNumber block) const { return next(block) == block; }

    void add(BlockRange range);
    void clear() { count_ = 0; }

private:
    std::span<const BlockRange> ranges() const { return std::span(ranges_).first(count_); }
    void join_with_next(size_t index);

    uint32 count_;
    std::array<BlockRange, capacity + 1> ranges_; // in order, with gaps between them
};

} // namespace advisory_ingest
