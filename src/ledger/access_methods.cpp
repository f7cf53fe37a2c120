// The two index access methods through which the server manages a ledger.
//
// An index of advisory_ingest_pages, on an empty unlogged table, owns the tail's pages: the server
// buffers them, keeps them over a clean restart and empties them after a crash. An index of
// advisory_ingest_log, on the key log, holds the runs. The server also calls it for each insert (a
// restore, logical replication), rewrite and vacuum of the log, which no setting can turn off as it
// can a trigger.
//
// Each backs an exclusion constraint that excludes nothing. Such an index cannot be dropped by
// itself, nor be rebuilt concurrently, which would leave two writers with two copies.
#include "ledger/rebuild.h"
#include "ledger/upkeep.h"

namespace advisory_ingest {

namespace {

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
    return create<IndexBuildResult>();
}

bool refuse_insert(Relation, Datum *, bool *, ItemPointer, Relation table, IndexUniqueCheck, bool,
                   IndexInfo *) {
    ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("table \"%s\" takes no rows", RelationGetRelationName(table)));
}

// The file stays empty, and the ledger's next user fills it. Every rewrite of the log comes here.
IndexBuildResult *build_on_log(Relation log, Relation index, IndexInfo *info) {
    refuse_concurrent_build(index, *info);
    if (const std::optional<LedgerPages> pages = LedgerPages::of(log))
        pages->require_belonging_to(log);
    return create<IndexBuildResult>();
}

bool log_aminsert(Relation runs, Datum *, bool *, ItemPointer row, Relation log, IndexUniqueCheck,
                  bool, IndexInfo *) {
    // A dump of 0.1.0 can bring the keys before the definition. The first user will find them.
    if (RelationGetNumberOfBlocks(runs) == 0 && !LedgerDefinition::of_log(RelationGetRelid(log)))
        return false;
    const LedgerStorage &storage = LedgerStorage::cached_for(RelationGetRelid(log));
    in_scratch(
        [&] { with_index(storage, [&](LedgerIndex &index) { index_new_row(index, *row); }); });
    return false;
}

// Stale entries are harmless, so a ledger in disorder is passed over rather than stop the vacuum.
template <typename Clean>
void vacuum_ledger(Relation log_index, Clean clean) {
    Relation log = table_open(log_index->rd_index->indrelid, NoLock);
    const std::optional<LedgerPages> pages = LedgerPages::of(log);
    const std::optional<KeyShape> shape = try_shape_of_log(log);
    if (shape && pages && pages->belong_to(log)) {
        LedgerIndex index(log, *shape, index_source(log, *shape), RelationGetRelid(log_index),
                          pages->index);
        if (index.are_runs_complete())
            clean(index);
        index.close();
    }
    table_close(log, NoLock);
}

IndexBulkDeleteResult *vacuum_tail(IndexVacuumInfo *info, IndexBulkDeleteResult *result,
                                   IndexBulkDeleteCallback is_dead, void *dead_rows) {
    vacuum_ledger(info->index, [&](LedgerIndex &index) {
        const bool is_started = index.tail().index().is_started_from(index.tail_source());
        for (Hash next = 0; is_started && next < hash_end;) {
            compat::vacuum_delay();
            next = index.tail().remove_if(next, [&](const Entry &entry) {
                ItemPointerData row = entry.row();
                return is_dead(&row, dead_rows);
            });
        }
    });
    return result;
}

IndexBulkDeleteResult *vacuum_runs(IndexVacuumInfo *info, IndexBulkDeleteResult *result) {
    if (!info->analyze_only)
        vacuum_ledger(info->index,
                      [&](LedgerIndex &index) { drop_dead_runs(index, info->strategy); });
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
    routine->aminsert = log_aminsert;
    routine->ambulkdelete = vacuum_tail;
    routine->amvacuumcleanup = vacuum_runs;
    PG_RETURN_POINTER(routine);
}

} // namespace advisory_ingest
