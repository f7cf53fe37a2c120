#include "runs/block_set.h"

namespace advisory_ingest {

uint64 BlockSet::size() const {
    uint64 size = 0;
    for (const BlockRange &range : ranges())
        size += range.size();
    return size;
}

BlockNumber BlockSet::next(BlockNumber from) const {
    const auto range = std::ranges::upper_bound(ranges(), from, {}, &BlockRange::end);
    return range == ranges().end() ? InvalidBlockNumber : std::max(from, range->first);
}

void BlockSet::join_with_next(size_t index) {
    ranges_[index].end = std::max(ranges_[index].end, ranges_[index + 1].end);
    std::shift_left(ranges_.begin() + index + 1, ranges_.begin() + count_--, 1);
}

void BlockSet::add(BlockRange range) {
    if (range.size() == 0)
        return;
    size_t place = count_++;
    for (; place > 0 && ranges_[place - 1].first > range.first; place--)
        ranges_[place] = ranges_[place - 1];
    ranges_[place] = range;

    for (size_t i = 0; i + 1 < count_;)
        if (ranges_[i].end >= ranges_[i + 1].first)
            join_with_next(i);
        else
            i++;
    if (count_ <= capacity)
        return;

    const auto gap_after = [&](size_t i) { return ranges_[i + 1].first - ranges_[i].end; };
    size_t narrowest = 0;
    for (size_t i = 1; i + 1 < count_; i++)
        if (gap_after(i) < gap_after(narrowest))
            narrowest = i;
    join_with_next(narrowest);
}

} // namespace advisory_ingest
