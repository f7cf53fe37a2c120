#include "ledger/upkeep.h"

#include "runs/merge.h"
#include "runs/run_filter.h"
#include "runs/run_writer.h"
#include "server/random.h"

namespace advisory_ingest {

namespace {

uint32 pages_per_step() {
    return std::clamp(seal_after / 48, 1, 64);
}

bool is_seal_due(const Directory &directory) {
    return (std::cmp_greater_equal(directory.open_blocks.size(), seal_after) ||
            directory.open_blocks.is_nearly_full() ||
            directory.open_bytes >= uint64{2} * seal_after * BLCKSZ) &&
           directory.run_count < Directory::max_runs;
}

// Rows are going into holes all over the log. A full set would take in all the blocks between them,
// faster than seals survey them, and a recovery would have to read those too.
bool is_seal_urgent(const Directory &directory) {
    return directory.open_blocks.is_nearly_full() && is_seal_due(directory);
}

UnfinishedRun plan_seal(LedgerIndex &index) {
    // Writers who have not seen the new epoch yet can add a few more.
    const uint64 count = index.tail().count();
    return index.directory().plan_run(count + count / 256);
}

void begin_seal(LedgerIndex &index) {
    const UnfinishedRun seal = plan_seal(index);
    index.runs().change([&](Directory &directory) {
        directory.epoch++;
        directory.sealing_blocks = directory.open_blocks;
        directory.open_blocks.clear();
        directory.open_bytes = 0;
        directory.seal = seal;
        directory.seal_phase = SealPhase::survey;
        directory.seal_cursor = 0;
    });
}

void survey_for_seal(LedgerIndex &index) {
    const BlockSet &blocks = index.directory().sealing_blocks;
    RowBounds bounds;
    MemoryContext scratch = create_scratch_context();
    LogReader reader(index.log(), index.shape());
    BlockNumber block = blocks.next(index.directory().seal_cursor);
    for (uint32 done = 0; block != InvalidBlockNumber && done < 2 * pages_per_step(); done++) {
        CHECK_FOR_INTERRUPTS();
        reader.visit_block(block, [&](ItemPointerData, LogReader::State) {
            in_scratch(scratch, [&] { bounds.add(bounds_of_row(reader, index.shape())); });
        });
        block = blocks.next(block + 1);
    }
    reader.release();
    index.runs().change([&](Directory &directory) {
        directory.seal.run.bounds.add(bounds);
        directory.seal_cursor = block;
        if (block == InvalidBlockNumber)
            directory.seal_phase = SealPhase::copy;
    });
}

void copy_for_seal(LedgerIndex &index) {
    UnfinishedRun seal = index.directory().seal;
    Vector<Entry> entries;
    const auto load = [&](Hash from) {
        const Hash end = index.tail().read(from, index.directory().epoch - 1, entries);
        return Slice{entries, end};
    };
    const RunProgress progress = RunWriter(index.runs(), seal, load).write(pages_per_step());
    // A tail that was read again after a crash can have more entries than the lost one.
    if (progress == RunProgress::out_of_room) {
        const RowBounds bounds = seal.run.bounds;
        seal = plan_seal(index);
        seal.run.bounds = bounds;
    }
    index.runs().change([&](Directory &directory) {
        directory.seal = progress == RunProgress::finished ? UnfinishedRun{} : seal;
        if (progress != RunProgress::finished)
            return;
        directory.publish(seal.run, directory.run_count);
        directory.sealing_blocks.clear();
        directory.seal_phase = SealPhase::purge;
        directory.seal_cursor = 0;
    });
}

void purge_for_seal(LedgerIndex &index) {
    Hash next = index.directory().seal_cursor;
    for (size_t visited = 0; next < hash_end && visited < pages_per_step() * LeafPage::capacity;
         visited += LeafPage::capacity)
        next = index.tail().remove_epoch(next, index.directory().epoch - 1, visited);
    index.runs().change([&](Directory &directory) {
        directory.seal_cursor = next;
        if (next == hash_end)
            directory.seal_phase = SealPhase::none;
    });
}

// Whoever next needs one of the moved pages fills it.
void resize_filter(LedgerIndex &index, size_t keys) {
    const uint32 pages = keys / RunFilter::keys_per_fill + 1;
    index.runs().change([&](Directory &directory) {
        directory.filter.unmoved -= std::min(pages, directory.filter.unmoved);
    });
}

// The share of so many keys. Seals come first, since they bound the recovery.
void run_step(LedgerIndex &index, size_t keys) {
    constexpr size_t merged_entries_per_key = 8;
    if (index.directory().filter.unmoved > 0)
        resize_filter(index, keys);
    switch (index.directory().seal_phase) {
    case SealPhase::survey:
        return survey_for_seal(index);
    case SealPhase::copy:
        return copy_for_seal(index);
    case SealPhase::purge:
        return purge_for_seal(index);
    case SealPhase::none:
        if (is_seal_due(index.directory()))
            return begin_seal(index);
        return merge_step(index.runs(), keys * merged_entries_per_key / RunPage::capacity + 1);
    }
}

// In large portions, since each costs a WAL record.
void count_open_bytes(LedgerIndex &index, size_t bytes) {
    const size_t portion = size_t{BLCKSZ} * std::max(seal_after / 16, 1);
    if (const size_t portions = divide_at_random(bytes, portion); portions > 0)
        index.runs().change(
            [&](Directory &directory) { directory.open_bytes += portions * portion; });
}

bool has_work(const Directory &directory) {
    return directory.seal_phase != SealPhase::none || is_seal_due(directory) ||
           directory.filter.unmoved > 0 || has_merge_to_do(directory);
}

bool is_far_behind(const Directory &directory) {
    return directory.open_blocks.size() >= uint64{2} * seal_after ||
           directory.run_count >= many_runs || is_seal_urgent(directory);
}

// Rows never move, so a run is of no more use once none of the blocks that it points to has a row
// as old as its newest. That is read from the log, and does not depend on "remember" or the clock.
bool has_live_rows(LedgerIndex &index, const Run &run, BufferAccessStrategy ring) {
    constexpr uint32 pages_per_slice = 16;
    const Hash slice = hash_end / (run.pages / pages_per_slice + 1) + 1;
    const BlockNumber blocks = RelationGetNumberOfBlocks(index.log());
    const std::span<bool> is_checked = allocate_zeroed<bool>(blocks);
    LogReader reader(index.log(), index.shape(), ring);
    Vector<Entry> entries;
    bool is_live = false;
    for (Hash from = 0; from < hash_end && !is_live; from += slice) {
        entries.clear();
        // A run that was merged meanwhile is judged by the next vacuum.
        is_live = !index.runs().read(run, from, std::min(from + slice, hash_end), entries);
        for (const Entry &entry : entries) {
            if (is_live || entry.block() >= blocks ||
                std::exchange(is_checked[entry.block()], true))
                continue;
            reader.visit_block(entry.block(), [&](ItemPointerData, LogReader::State) {
                is_live |= reader.claimed_at() <= run.bounds.newest;
            });
            reader.release();
            compat::vacuum_delay();
        }
        compat::vacuum_delay();
    }
    return is_live;
}

// Ids begin again when the index is started over, which draws a new seed.
void drop_run(LedgerIndex &index, uint64 id, uint64 seed) {
    locks::acquire(index.upkeep_lock());
    index.runs().change([&](Directory &directory) {
        const std::span<const Run> runs = directory.runs();
        if (const auto run = std::ranges::find(runs, id, &Run::id);
            run != runs.end() && directory.seed == seed)
            directory.drop(run - runs.begin());
    });
    locks::release(index.upkeep_lock());
}

} // namespace

RowBounds bounds_of_row(LogReader &row, KeyShape shape) {
    RowBounds bounds{RankRange::all(), row.claimed_at()};
    // If its writer rolls back, a toasted key can vanish while we read it.
    if (shape.columns[0].bytewise && !row.has_external_keys()) {
        bounds.ranks = {};
        for (size_t position = 0, count = row.key_count(); position < count; position++)
            bounds.ranks.add(rank_of(shape, row.key(position)));
    }
    return bounds;
}

// A seal's work grows with both the keys and the bytes of the log. At this pace it takes about a
// quarter of the next epoch. The other steps go to merges, whose work grows with the keys alone.
void keep_up_after_writing(LedgerIndex &index, size_t keys, size_t bytes) {
    constexpr size_t bytes_per_key = 16;
    constexpr size_t weight_per_page = 96;
    count_open_bytes(index, bytes);
    const size_t weight = std::max<size_t>(1, keys + bytes / bytes_per_key);
    const size_t weight_per_step = pages_per_step() * weight_per_page;
    const size_t steps = divide_at_random(weight, weight_per_step);
    for (size_t done = 0;
         done < steps ? has_work(index.directory()) : is_seal_urgent(index.directory()); done++) {
        if (is_far_behind(index.directory()))
            locks::acquire(index.upkeep_lock());
        else if (locks::try_acquire(index.upkeep_lock()) == LOCKACQUIRE_NOT_AVAIL)
            return;
        index.refresh();
        in_scratch([&] { run_step(index, weight_per_step * keys / weight); });
        locks::release(index.upkeep_lock());
    }
}

void drop_dead_runs(LedgerIndex &index, BufferAccessStrategy ring) {
    MemoryContext scratch = create_scratch_context();
    const uint64 seed = index.directory().seed;
    for (const Run &run : copy_of(index.directory().runs()))
        in_scratch(scratch, [&] {
            if (!has_live_rows(index, run, ring))
                drop_run(index, run.id, seed);
        });
    MemoryContextDelete(scratch);
}

} // namespace advisory_ingest
