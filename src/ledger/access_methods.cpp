// The two index access methods through which the server manages a ledger.
//
// An index of advisory_ingest_pages, on an empty unlogged table, owns the hash index's pages: the
// server buffers them, keeps them over a clean restart and empties them after a crash. An index of
// advisory_ingest_log, on the key log, holds nothing. It passes on each insert (a restore, logical
// replication), rewrite and vacuum of the log, which no setting can turn off as it can a trigger.
//
// Each backs an exclusion constraint that excludes nothing. Such an index cannot be dropped by
// itself, nor be rebuilt concurrently, which would leave two writers with two copies.
#include "ledger/rebuild.h"

namespace advisory_ingest {

namespace {

IndexBuildResult *no_entries() {
    return create<IndexBuildResult>();
}

void refuse_concurrent_build(Relation index, const IndexInfo &info) {
    if (info.ii_Concurrent)
        ereport(
            ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("index \"%s\" cannot be built concurrently", RelationGetRelationName(index)));
}

IndexBuildResult *build_pages(Relation table, Relation index, IndexInfo *info) {
    refuse_concurrent_build(index, *info);
    if (table->rd_rel->relpersistence != RELPERSISTENCE_UNLOGGED)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("table \"%s\" must be unlogged", RelationGetRelationName(table)),
                errdetail("A ledger's pages write no WAL, so a crash has to empty them."));
    IndexPages(index).create_meta(MAIN_FORKNUM);
    return no_entries();
}

bool refuse_insert(Relation, Datum *, bool *, ItemPointer, Relation table, IndexUniqueCheck, bool,
                   IndexInfo *) {
    ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("table \"%s\" takes no rows", RelationGetRelationName(table)));
    pg_unreachable();
}

// Rows may have moved, or arrived while there was no index to hear of them. The build's lock on the
// log keeps everybody out of the pages.
IndexBuildResult *build_on_log(Relation log, Relation index, IndexInfo *info) {
    refuse_concurrent_build(index, *info);
    if (const std::optional<LedgerPages> pages = LedgerPages::of(log)) {
        pages->require_belonging_to(log);
        Relation pages_index = index_open(pages->index, NoLock);
        IndexPages(pages_index).mark_empty();
        index_close(pages_index, NoLock);
    }
    return no_entries();
}

bool hear_of_insert(Relation, Datum *, bool *, ItemPointer row, Relation log, IndexUniqueCheck,
                    bool, IndexInfo *) {
    const LedgerStorage &storage = LedgerStorage::cached_for(RelationGetRelid(log));
    Relation pages_index = index_open(storage.pages.index, NoLock);
    const HashIndex index(pages_index);

    MemoryContext scratch = create_scratch_context();
    in_context(scratch, [&] {
        // The keys are read in any case, so that a malformed row is refused now and not by a
        // rebuild.
        Vector<Entry> entries;
        LogReader reader(log, storage.shape);
        if (reader.visit(*row) != LogReader::State::gone)
            collect_entries(reader, *row, storage.shape, index.meta().seed, entries);
        reader.release();
        sort_by_hash<Entry>(entries);
        if (index.is_started_from(storage.source))
            index.add(entries);
        else // The source that it was built from could come back, and it would lack these keys.
            index.pages().change_meta([&](MetaPage &meta) {
                if (meta.source != storage.source)
                    meta.state = IndexState::empty;
            });
    });
    MemoryContextDelete(scratch);
    index_close(pages_index, NoLock);
    return false;
}

// Stale entries are harmless, so a ledger in disorder is passed over rather than stop the vacuum.
IndexBulkDeleteResult *hear_of_vacuum(IndexVacuumInfo *info, IndexBulkDeleteResult *result,
                                      IndexBulkDeleteCallback is_dead, void *dead_rows) {
    Relation log = table_open(info->index->rd_index->indrelid, NoLock);
    const std::optional<LedgerPages> pages = LedgerPages::of(log);
    const std::optional<KeyShape> shape = try_shape_of_log(log);
    if (shape && pages && pages->belong_to(log)) {
        Relation pages_index = index_open(pages->index, NoLock);
        const HashIndex index(pages_index);
        const bool is_started = index.is_started_from(index_source(log, *shape));
        for (Hash next = 0; is_started && next < Hash{1} << hash_bits;) {
            compat::vacuum_delay();
            const Group group = index.lock_group(next, exclusive);
            group.remove_if([&](const Entry &entry) {
                ItemPointerData row = entry.row();
                return is_dead(&row, dead_rows);
            });
            next = group.head().end();
            group.release();
        }
        index_close(pages_index, NoLock);
    }
    table_close(log, NoLock);
    return result;
}

// The only operator is never true, so a scan that finds nothing is right.
IndexAmRoutine *routine_that_finds_nothing() {
    IndexAmRoutine *routine = makeNode(IndexAmRoutine);
    routine->amstrategies = 1;
    routine->ambuildempty = [](Relation) {};
    routine->ambulkdelete = [](IndexVacuumInfo *, IndexBulkDeleteResult *result,
                               IndexBulkDeleteCallback, void *) { return result; };
    routine->amvacuumcleanup = [](IndexVacuumInfo *, IndexBulkDeleteResult *result) {
        return result;
    };
    routine->amcostestimate = [](PlannerInfo *, IndexPath *, double, Cost *startup, Cost *total,
                                 Selectivity *selectivity, double *correlation, double *pages) {
        *startup = *total = *selectivity = *correlation = *pages = 0;
    };
    routine->amoptions = [](Datum, bool) -> bytea * { return nullptr; };
    routine->amvalidate = [](Oid) { return true; };
    routine->ambeginscan = RelationGetIndexScan;
    routine->amrescan = [](IndexScanDesc, ScanKey, int, ScanKey, int) {};
    routine->amgettuple = [](IndexScanDesc, ScanDirection) { return false; };
    routine->amendscan = [](IndexScanDesc) {};
    return routine;
}

} // namespace

// Vacuum and pg_dump must work before the extension is updated.
UNVERSIONED_SQL_FUNCTION(ledger_pages_handler) {
    IndexAmRoutine *routine = routine_that_finds_nothing();
    routine->ambuild = build_pages;
    routine->ambuildempty = [](Relation index) { IndexPages(index).create_meta(INIT_FORKNUM); };
    routine->aminsert = refuse_insert;
    PG_RETURN_POINTER(routine);
}

UNVERSIONED_SQL_FUNCTION(ledger_log_handler) {
    IndexAmRoutine *routine = routine_that_finds_nothing();
    routine->ambuild = build_on_log;
    routine->aminsert = hear_of_insert;
    routine->ambulkdelete = hear_of_vacuum;
    PG_RETURN_POINTER(routine);
}

} // namespace advisory_ingest
