#include "ledger/rebuild.h"

namespace advisory_ingest {

namespace {

// Reads the log from a block on, and hands consume(entries, next_block) its entries in sorted
// chunks. The first chunks are small and each is twice the last, up to maintenance_work_mem, so
// that a caller who is cancelled, however soon, has finished about half of its work.
template <typename Wanted, typename Consume>
void scan_in_chunks(const LedgerStorage &storage, Relation log, uint64 seed, BlockNumber block,
                    Wanted wanted, Consume consume) {
    // A third for the entries, a third for their sort, and the rest for the caller.
    const size_t max_chunk =
        std::min<size_t>(maintenance_work_mem * size_t{1024}, MaxAllocSize) / (3 * sizeof(Entry));
    const BlockNumber end = RelationGetNumberOfBlocks(log);
    MemoryContext chunk_context = create_scratch_context();
    MemoryContext block_context = create_scratch_context();
    BufferAccessStrategy ring = GetAccessStrategy(BAS_BULKREAD);
    LogReader reader(log, storage.shape);
    reader.use_ring(ring);

    for (size_t chunk = 1024; block < end; chunk = std::min(chunk * 2, max_chunk))
        in_scratch(chunk_context, [&] {
            Vector<Entry> entries;
            entries.reserve(chunk + BLCKSZ); // the last block overshoots
            for (; block < end && entries.size() < chunk; block++)
                in_scratch(block_context, [&] {
                    CHECK_FOR_INTERRUPTS();
                    reader.visit_block(block, [&](ItemPointerData row, LogReader::State state) {
                        if (wanted(state))
                            collect_entries(reader, row, storage.shape, seed, entries);
                    });
                    reader.release();
                });
            sort_by_hash<Entry>(entries);
            consume(std::span<const Entry>(entries), block);
        });

    FreeAccessStrategy(ring);
    MemoryContextDelete(block_context);
    MemoryContextDelete(chunk_context);
}

} // namespace

void collect_entries(LogReader &reader, ItemPointerData row, const KeyShape &shape, uint64 seed,
                     Vector<Entry> &entries) {
    const size_t count = reader.key_count();
    for (size_t position = 0; position < count; position++)
        entries.push_back({shorten_hash(shape.hash(reader.key(position), seed)), row, position});
}

// No claim runs meanwhile, as each comes through here first. A plain insert into the log can: it
// adds its own entries once the index is started, and until then its row is there for the scan to
// find. Rows of running and prepared transactions are included, since they are claims.
void complete_index(const LedgerStorage &storage, Relation log, HashIndex &index) {
    if (index.is_complete_for(storage.source))
        return;
    const LockId lock{LockKind::ledger_rebuild, storage.log};
    const auto describe = [&] {
        errcontext("rebuilding the index of key log \"%s\"", RelationGetRelationName(log));
    };
    with_error_context(describe, [&] {
        locks::acquire(lock);
        index.reread_meta();
        if (!index.is_started_from(storage.source))
            index.start_over(storage.source);
        if (!index.is_complete_for(storage.source)) {
            scan_in_chunks(
                storage, log, index.meta().seed, index.meta().rebuilt_blocks,
                [](LogReader::State) { return true; },
                [&](std::span<const Entry> entries, BlockNumber next_block) {
                    index.add(entries);
                    index.pages().change_meta(
                        [&](MetaPage &meta) { meta.rebuilt_blocks = next_block; });
                    index.reread_meta();
                });
            index.pages().change_meta([](MetaPage &meta) { meta.state = IndexState::complete; });
            index.reread_meta();
        }
        locks::release(lock);
    });
}

uint64 count_missing_entries(const LedgerStorage &storage, Relation log, const HashIndex &index) {
    uint64 missing = 0;
    scan_in_chunks(
        storage, log, index.meta().seed, 0,
        // A running writer may not have added its entries yet.
        [](LogReader::State state) { return state != LogReader::State::in_doubt; },
        [&](std::span<const Entry> entries, BlockNumber) {
            Vector<Entry> found;
            LogReader reader(log, storage.shape);
            index.find(entries, found, [&](size_t i) {
                // The row may have expired since it was read, and its entry gone with it.
                if (std::ranges::find(found, entries[i]) == found.end() &&
                    reader.visit(entries[i].row()) != LogReader::State::gone)
                    missing++;
                if (i + 1 < entries.size() && starts_run(entries, i + 1))
                    found.clear();
            });
            reader.release();
        });
    return missing;
}

} // namespace advisory_ingest
