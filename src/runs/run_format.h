// The pages of a key log's own index. They are in the WAL, but can be made again from the log, so
// this format may change freely, with page_format_version.
//
// Block 0 is the directory, and every other block belongs to a run or is free. A run is an array of
// entries in the order of their hashes, which never changes once the directory lists it. Every
// change of state is one WAL record for the directory, so a crash or an error can come anywhere.
// There is no list of free blocks to keep in step: free is what the directory does not mention.
#pragma once

#include "hash_index/page_format.h"
#include "runs/block_set.h"

namespace advisory_ingest {

inline constexpr BlockNumber directory_block = 0;

// A summary of a key that is equal for equal keys, and rises with keys that rise with time.
using KeyRank = std::array<uint64, 2>;

struct RankRange {
    KeyRank least{PG_UINT64_MAX, PG_UINT64_MAX};
    KeyRank greatest{};

    static RankRange all() { return {{}, {PG_UINT64_MAX, PG_UINT64_MAX}}; }
    void add(const RankRange &other) {
        least = std::min(least, other.least);
        greatest = std::max(greatest, other.greatest);
    }
    bool overlaps(const RankRange &other) const {
        return least <= other.greatest && other.least <= greatest;
    }
};

// What holds for all the log rows that depend on a run.
struct RowBounds {
    RankRange ranks;
    TimestampTz newest = DT_NOBEGIN;

    void add(const RowBounds &other) {
        ranks.add(other.ranks);
        newest = std::max(newest, other.newest);
    }
};

struct RunPage {
    static constexpr PageKind expected_kind = PageKind::run;
    static constexpr size_t capacity = (page_space - 4 * sizeof(uint64)) / sizeof(Entry);
    // With this slack about one entry in a hundred spills from its predicted page.
    static constexpr size_t planned_entries = capacity * 96 / 100;

    PageKind kind;
    uint32 count;
    uint64 run;
    Hash start; // earlier pages have only lower hashes
    Hash end;   // later pages have none lower than this
    std::array<Entry, capacity> entries;
};

struct Run {
    static constexpr size_t max_extents = 6;

    uint64 id;        // on each of its pages; never used twice, and never 0
    uint64 published; // the directory's version that first listed it; 0 until then
    uint64 entries;
    RowBounds bounds;
    // Hashes are spread evenly over this many pages, so most entries lie on the page that their
    // hash predicts. The others have spilled to a neighbour.
    uint32 planned_pages;
    uint32 pages;
    std::array<BlockRange, max_extents> extents; // the blocks of its pages, in their order

    BlockNumber block_of(uint32 page) const {
        for (const BlockRange &extent : extents) {
            if (page < extent.size())
                return extent.first + page;
            page -= extent.size();
        }
        return InvalidBlockNumber;
    }
    uint32 predicted_page(Hash hash) const { return scale(hash, planned_pages); }
    // Unlike its entries, this is the same while it is written.
    uint64 planned_entries() const { return uint64{planned_pages} * RunPage::planned_entries; }
};

inline uint64 entries_of(std::span<const Run> runs) {
    return std::accumulate(runs.begin(), runs.end(), uint64{0},
                           [](uint64 sum, const Run &run) { return sum + run.entries; });
}

// A run that is being written. Its counts are those so far.
struct UnfinishedRun {
    Run run; // id 0 if there is none
    uint64 expected_entries;
    Hash next_start; // for the next page
    Hash next_hash;  // all lower hashes are written, and none of the others

    bool exists() const { return run.id != 0; }
};

// A page of the filter: it serves that one of so many equal parts of the range of hashes.
struct FilterPlace {
    uint32 number;
    uint32 pages;

    bool operator==(const FilterPlace &) const = default;
};

// A new size outdates every page of the filter, so hashes move to it a few pages at a time. They
// begin at the end from which no page is needed under both sizes at once.
struct FilterSize {
    static constexpr uint32 max_pages = 1 << 21;

    uint32 pages;
    uint32 unmoved; // of these pages
    uint32 old_pages;

    FilterPlace place_of(Hash hash) const {
        const uint32 number = scale(hash, pages);
        if (pages > old_pages ? number >= unmoved : number < pages - unmoved)
            return {number, pages};
        return {scale(hash, old_pages), old_pages};
    }
    bool is_plausible() const {
        return unmoved <= pages && std::max(pages, old_pages) <= max_pages;
    }
};

enum class SealPhase : uint32 { none, survey, copy, purge };

struct Directory {
    static constexpr PageKind expected_kind = PageKind::directory;
    static constexpr size_t max_runs = 40;
    static constexpr size_t runs_per_merge = 4;

    PageKind kind;
    IndexState state;
    IndexSource source;
    uint64 seed;              // of all hashes; random, so that nobody can prepare colliding keys
    uint64 version;           // rises with every change
    BlockNumber built_blocks; // of the log, while rebuilding

    // The blocks of the log whose rows may be in no run: see ledger_index.h.
    uint64 epoch;
    BlockSet open_blocks;
    BlockSet sealing_blocks;
    uint64 open_bytes; // an estimate of what the open blocks' rows hold, with their toasted keys

    SealPhase seal_phase;
    uint64 seal_cursor; // a block of the log in the survey, a hash in the purge
    UnfinishedRun seal;
    UnfinishedRun merge;
    uint32 first_merged; // the merge's inputs are the runs from this place on

    uint64 merge_count; // only for show
    uint64 drop_count;

    FilterSize filter;
    uint32 run_count;
    std::array<Run, max_runs> run_slots; // oldest first

    std::span<const Run> runs() const { return std::span(run_slots).first(run_count); }
    bool is_plausible() const {
        return run_count <= max_runs && filter.is_plausible() && seal_phase <= SealPhase::purge &&
               open_blocks.is_plausible() && sealing_blocks.is_plausible() &&
               (!merge.exists() || uint64{first_merged} + runs_per_merge <= run_count);
    }

    // Nothing is reserved until the result is stored in this directory.
    UnfinishedRun plan_run(uint64 expected_entries) const;
    // Lists a finished run in place of count others.
    void publish(Run run, size_t place, size_t count = 0);
    void drop(size_t place);
};

static_assert(sizeof(RunPage) <= page_space && sizeof(Directory) <= page_space);

} // namespace advisory_ingest
