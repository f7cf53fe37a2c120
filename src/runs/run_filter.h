// One Bloom filter for all runs, which tells which of them may hold a hash.
//
// A page serves a range of hashes. A hash has one cache line there, in which each run sets other
// bits, so a look-up costs one page however many runs there are.
//
// The filter is a cache, in the unlogged pages of a hash index. Whoever finds a page missing or
// behind the directory brings it up to date, from that range of the runs. So it needs no upkeep of
// its own, and after a crash it fills again a page at a time.
//
// Writers touch every page within moments, and would all stall if the pages fell behind together.
// So a page takes a run's bits as soon as the seal or merge has got past its range, pages with many
// stale bits are filled again at random times, and a new size takes effect gradually.
#pragma once

#include "runs/run_store.h"

namespace advisory_ingest {

// One bit for each place in the directory.
using RunSet = uint64;
static_assert(Directory::max_runs <= 64);

class RunFilter {
public:
    // The size for that many entries. The present one is kept while it will do.
    static FilterSize size_for(uint64 entries, FilterSize present);
    // Filling a page is worth about so many look-ups, when it can be put off.
    static constexpr size_t keys_per_fill = 128;

    // The pages are those of a hash index that was started over with the store's present seed.
    RunFilter(const IndexPages &pages, BlockNumber root, const RunStore &store)
        : pages_(pages), root_(root), store_(store) {}
    // Returns the root for a new, empty filter.
    static BlockNumber create(const IndexPages &pages);

    // Narrows each set to the runs that may hold its hash. The hashes are in order. False if the
    // store's copy of the directory is outdated.
    [[nodiscard]] bool narrow(std::span<const Hash> hashes, std::span<RunSet> sets) const;

private:
    struct BlockList;
    struct FilterPage;

    template <typename T>
    BlockNumber child(IndexPage<BlockList> list, size_t slot) const;
    bool prepare(IndexPage<FilterPage> page, FilterPlace place, size_t keys) const;
    bool update(FilterPage &page, FilterPlace place) const;

    const IndexPages &pages_;
    BlockNumber root_;
    const RunStore &store_;
};

} // namespace advisory_ingest
