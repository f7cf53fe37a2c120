#include "ledger/rebuild.h"

#include "ledger/upkeep.h"
#include "runs/merge.h"
#include "runs/run_filter.h"
#include "runs/run_writer.h"

namespace advisory_ingest {

namespace {

struct Chunk {
    Vector<Entry> entries;
    RowBounds bounds;
    BlockNumber next_block;
};

// Reads the blocks of the log that next(from) names, and calls collect(reader, row, state, chunk)
// for each row. Hands consume(chunk) the sorted entries. The first chunks are small and each is
// twice the last, up to maintenance_work_mem, so that a caller who is cancelled, however soon, has
// finished about half of its work.
template <typename Next, typename Collect, typename Consume>
void scan_in_chunks(const LedgerIndex &index, BlockNumber first, Next next, Collect collect,
                    Consume consume) {
    // Two fifths for the entries, as much for their sort, and the rest for the caller.
    const size_t max_chunk = std::min<size_t>(maintenance_work_mem * size_t{1024}, MaxAllocSize) *
                             2 / (5 * sizeof(Entry));
    const BlockNumber end = RelationGetNumberOfBlocks(index.log());
    MemoryContext chunk_context = create_scratch_context();
    MemoryContext block_context = create_scratch_context();
    BufferAccessStrategy ring = GetAccessStrategy(BAS_BULKREAD);
    LogReader reader(index.log(), index.shape(), ring);

    BlockNumber block = next(first);
    for (size_t size = 1024; block < end; size = std::min(size * 2, max_chunk))
        in_scratch(chunk_context, [&] {
            Chunk chunk;
            chunk.entries.reserve(size + BLCKSZ); // the last block overshoots
            for (; block < end && chunk.entries.size() < size; block = next(block + 1))
                in_scratch(block_context, [&] {
                    CHECK_FOR_INTERRUPTS();
                    reader.visit_block(block, [&](ItemPointerData row, LogReader::State state) {
                        collect(reader, row, state, chunk);
                    });
                    reader.release();
                });
            chunk.next_block = block;
            sort_by_hash<Entry>(chunk.entries);
            consume(chunk);
        });

    FreeAccessStrategy(ring);
    MemoryContextDelete(block_context);
    MemoryContextDelete(chunk_context);
}

void publish_chunk(RunStore &runs, const Chunk &chunk) {
    constexpr uint32 pages_per_merge_step = 1024;
    MemoryContext scratch = create_scratch_context();
    while (runs.directory().run_count >= many_runs)
        in_scratch(scratch, [&] { merge_step(runs, pages_per_merge_step); });

    const Run run = write_run(runs, chunk.entries, chunk.bounds);
    runs.change([&](Directory &directory) {
        directory.publish(run, directory.run_count);
        directory.built_blocks = chunk.next_block;
    });
}

// Writers merge the runs later. A short log needs none, and is left to the tail.
void build_runs(LedgerIndex &index) {
    const BlockNumber first = index.directory().built_blocks;
    const BlockNumber end = RelationGetNumberOfBlocks(index.log());
    const bool is_short = first == 0 && std::cmp_less(end, seal_after);
    if (!is_short)
        scan_in_chunks(
            index, first, std::identity(),
            [&](LogReader &reader, ItemPointerData row, LogReader::State, Chunk &chunk) {
                collect_entries(index, reader, row, chunk.entries);
                chunk.bounds.add(bounds_of_row(reader, index.shape()));
            },
            [&](const Chunk &chunk) { publish_chunk(index.runs(), chunk); });
    index.runs().change([&](Directory &directory) {
        if (is_short)
            directory.open_blocks.add({0, end});
        directory.filter.unmoved = 0; // it has no pages yet
        directory.state = IndexState::complete;
    });
}

// A block can belong to both epochs, and its rows are then entered for both.
void build_tail(LedgerIndex &index) {
    const Directory &directory = index.directory();
    HashIndex &tail = index.tail().index();
    const auto change_meta = [&](auto change) {
        tail.pages().change_meta(change);
        tail.reread_meta();
    };
    scan_in_chunks(
        index, tail.meta().rebuilt_blocks,
        [&](BlockNumber from) {
            return std::min(directory.open_blocks.next(from), directory.sealing_blocks.next(from));
        },
        [&](LogReader &reader, ItemPointerData row, LogReader::State, Chunk &chunk) {
            const auto collect_for = [&](const BlockSet &blocks, uint64 epoch) {
                if (blocks.contains(ItemPointerGetBlockNumber(&row)))
                    collect_entries(index, reader, Tail::tagged(row, epoch), chunk.entries);
            };
            collect_for(directory.open_blocks, directory.epoch);
            collect_for(directory.sealing_blocks, directory.epoch - 1);
        },
        [&](const Chunk &chunk) {
            tail.add(chunk.entries);
            change_meta([&](MetaPage &meta) { meta.rebuilt_blocks = chunk.next_block; });
        });

    const BlockNumber filter = RunFilter::create(tail.pages());
    change_meta([&](MetaPage &meta) {
        meta.newest_custom_page = filter;
        meta.state = IndexState::complete;
    });
}

// The entries are in order, and the bounds are those of their rows.
uint64 count_missing(LedgerIndex &index, std::span<const Entry> entries, const RowBounds &bounds) {
    Vector<Hash> hashes;
    for (const Entry &entry : entries)
        if (hashes.empty() || hashes.back() != entry.hash())
            hashes.push_back(entry.hash());
    Hits hits;
    index.find(hashes, bounds.ranks, hits);
    Vector<Entry> &found = hits.in_runs;
    found.append(hits.in_tail);
    sort_by_hash<Entry>(found);

    LogReader reader(index.log(), index.shape());
    const uint64 missing = std::ranges::count_if(entries, [&](const Entry &entry) {
        CHECK_FOR_INTERRUPTS();
        // The row may have expired since it was read, and its entry gone with it.
        return !std::ranges::binary_search(found, entry) &&
               reader.visit(entry.row()) != LogReader::State::gone;
    });
    reader.release();
    return missing;
}

} // namespace

Run write_run(const RunStore &runs, std::span<const Entry> entries, const RowBounds &bounds) {
    UnfinishedRun output = runs.directory().plan_run(entries.size());
    output.run.bounds = bounds;
    const auto load = [&](Hash) { return Slice{entries, hash_end}; };
    if (RunWriter(runs, output, load).write(PG_UINT32_MAX) != RunProgress::finished)
        elog(ERROR, "a run has no room for the entries that it was planned for");
    return output.run;
}

void collect_entries(const LedgerIndex &index, LogReader &reader, ItemPointerData row,
                     Vector<Entry> &entries) {
    const size_t count = reader.key_count();
    for (size_t position = 0; position < count; position++)
        entries.push_back({index.hash(reader.key(position)), row, position});
}

// Nothing is added to the index meanwhile, as every writer comes through here first. One whose row
// is in the log already adds its entries afterwards. Rows of running and prepared transactions are
// included, since they are claims.
void complete_index(LedgerIndex &index) {
    if (index.is_complete())
        return;
    const auto describe = [&] {
        errcontext("rebuilding the index of key log \"%s\"", RelationGetRelationName(index.log()));
    };
    with_error_context(describe, [&] {
        HashIndex &tail = index.tail().index();
        locks::acquire(index.upkeep_lock());
        index.runs().refresh();
        tail.reread_meta();
        if (!index.are_runs_started())
            index.runs().start_over(index.runs_source());
        if (!tail.is_started_from(index.tail_source()))
            tail.start_over(index.tail_source());
        if (!index.are_runs_complete())
            build_runs(index);
        if (!index.is_complete())
            build_tail(index);
        locks::release(index.upkeep_lock());
    });
}

void index_new_row(LedgerIndex &index, ItemPointerData row) {
    Vector<Entry> entries;
    size_t bytes = 0;
    LogReader reader(index.log(), index.shape());
    if (reader.visit(row) != LogReader::State::gone) {
        collect_entries(index, reader, row, entries);
        bytes = reader.size();
    }
    reader.release();
    sort_by_hash<Entry>(entries);
    index.add(entries);
    keep_up_after_writing(index, entries.size(), bytes);
}

uint64 count_missing_entries(LedgerIndex &index) {
    constexpr size_t entries_per_look_up = 4096;
    uint64 missing = 0;
    MemoryContext scratch = create_scratch_context();
    scan_in_chunks(
        index, 0, std::identity(),
        [&](LogReader &reader, ItemPointerData row, LogReader::State state, Chunk &chunk) {
            // A running writer may not have added its entries yet.
            if (state == LogReader::State::in_doubt)
                return;
            collect_entries(index, reader, row, chunk.entries);
            chunk.bounds.add(bounds_of_row(reader, index.shape()));
        },
        [&](const Chunk &chunk) {
            for (std::span<const Entry> rest = chunk.entries; !rest.empty();) {
                size_t count = std::min(rest.size(), entries_per_look_up);
                while (count < rest.size() && rest[count].hash() == rest[count - 1].hash())
                    count++;
                in_scratch(scratch, [&] {
                    missing += count_missing(index, rest.first(count), chunk.bounds);
                });
                rest = rest.subspan(count);
            }
        });
    MemoryContextDelete(scratch);
    return missing;
}

} // namespace advisory_ingest
