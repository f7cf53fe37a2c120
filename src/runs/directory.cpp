// The changes to a directory's list of runs, and the finding of free blocks.
#include "runs/run_filter.h"

namespace advisory_ingest {

namespace {

// The last one is beyond all blocks in use.
Vector<BlockRange> free_ranges(const Directory &directory) {
    Vector<BlockRange> used;
    const auto note = [&](const Run &run) {
        for (const BlockRange &extent : run.extents)
            if (extent.size() > 0)
                used.push_back(extent);
    };
    std::ranges::for_each(directory.runs(), note);
    note(directory.seal.run);
    note(directory.merge.run);
    std::ranges::sort(used, {}, &BlockRange::first);

    Vector<BlockRange> free;
    BlockNumber next = directory_block + 1;
    for (const BlockRange &range : used) {
        if (range.first > next)
            free.push_back({next, range.first});
        next = range.end;
    }
    free.push_back({next, MaxBlockNumber});
    return free;
}

// Uses up the gaps, largest first, before it makes the file longer.
std::array<BlockRange, Run::max_extents> find_space(const Directory &directory, uint32 pages) {
    const Vector<BlockRange> free = free_ranges(directory);
    std::ranges::sort(free, {}, &BlockRange::size);
    std::span<const BlockRange> gaps(free.data(), free.size() - 1);

    std::array<BlockRange, Run::max_extents> extents{};
    for (size_t i = 0; pages > 0; i++) {
        BlockRange extent = free.back();
        if (const auto fit = std::ranges::lower_bound(gaps, pages, {}, &BlockRange::size);
            fit != gaps.end()) {
            extent = *fit;
        } else if (!gaps.empty() && i + 1 < extents.size()) {
            extent = gaps.back();
            gaps = gaps.first(gaps.size() - 1);
        }
        extents[i] = {extent.first, extent.first + std::min(pages, extent.size())};
        pages -= extents[i].size();
    }
    return extents;
}

void remove_runs(Directory &directory, size_t place, size_t count) {
    const auto slots = directory.run_slots.begin();
    std::shift_left(slots + place, slots + directory.run_count, static_cast<ptrdiff_t>(count));
    directory.run_count -= count;
}

} // namespace

UnfinishedRun Directory::plan_run(uint64 expected_entries) const {
    UnfinishedRun unfinished{};
    unfinished.expected_entries = expected_entries;
    unfinished.run.id = version + 1;
    unfinished.run.planned_pages = expected_entries / RunPage::planned_entries + 1;
    unfinished.run.extents = find_space(*this, unfinished.run.planned_pages);
    return unfinished;
}

void Directory::publish(Run run, size_t place, size_t count) {
    remove_runs(*this, place, count);
    if (run.entries == 0)
        return;
    uint32 pages = run.pages;
    for (BlockRange &extent : run.extents) {
        extent.end = extent.first + std::min(pages, extent.size());
        pages -= extent.size();
    }
    run.published = version;

    Assert(run_count < max_runs);
    std::shift_right(run_slots.begin() + place, run_slots.begin() + ++run_count, 1);
    run_slots[place] = run;
    filter = RunFilter::size_for(entries_of(runs()), filter);
}

void Directory::drop(size_t place) {
    if (merge.exists() && place < first_merged)
        first_merged--;
    else if (merge.exists() && place < first_merged + runs_per_merge)
        merge = {};
    remove_runs(*this, place, 1);
    drop_count++;
}

} // namespace advisory_ingest
