// The foreign-data wrapper whose tables are inlets.
//
// A view would need triggers, and under session_replication_role = replica it would then drop every
// row in silence. A wrapper is also told which columns a statement names, and when that ends.
#include "stream/inlet.h"

namespace advisory_ingest {

namespace {

void begin(ResultRelInfo *inlet, EState *query, bool is_copy) {
    const Bitmapset *named = ExecGetInsertedCols(inlet, query);
    Bitmapset *columns = nullptr;
    for (int member = -1; (member = bms_next_member(named, member)) >= 0;)
        columns = bms_add_member(columns, member + FirstLowInvalidHeapAttributeNumber - 1);
    // It could fill in a column that the statement does not name.
    if (const TriggerDesc *triggers = inlet->ri_TrigDesc; triggers != nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("inlet \"%s\" cannot have triggers",
                       RelationGetRelationName(inlet->ri_RelationDesc)),
                errhint("Put them on the stream's target."));
    inlet->ri_FdwState =
        create<InletWriter>(inlet->ri_RelationDesc, columns, query->es_query_cxt, is_copy);
}

void end(EState *, ResultRelInfo *inlet) {
    if (inlet->ri_FdwState != nullptr)
        static_cast<InletWriter *>(inlet->ri_FdwState)->flush();
}

List *refuse_returning(PlannerInfo *, ModifyTable *plan, Index, int) {
    if (plan->returningLists != NIL)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("an inlet cannot return rows"),
                errdetail("It does not know yet which rows are stored, nor with which defaults."),
                errhint("Leave out RETURNING. ingest_rows() tells which events were new."));
    return NIL;
}

} // namespace

UNVERSIONED_SQL_FUNCTION(inlet_handler) {
    FdwRoutine *routine = makeNode(FdwRoutine);
    // It holds no rows, so no scan is ever planned.
    routine->GetForeignRelSize = [](PlannerInfo *, RelOptInfo *inlet, Oid) {
        mark_dummy_rel(inlet);
    };
    routine->ExecForeignTruncate = [](List *, DropBehavior, bool) {};
    routine->PlanForeignModify = refuse_returning;
    routine->BeginForeignModify = [](ModifyTableState *statement, ResultRelInfo *inlet, List *, int,
                                     int flags) {
        if ((flags & EXEC_FLAG_EXPLAIN_ONLY) == 0)
            begin(inlet, statement->ps.state, false);
    };
    routine->BeginForeignInsert = [](ModifyTableState *statement, ResultRelInfo *inlet) {
        begin(inlet, statement->ps.state, true);
    };
    routine->ExecForeignInsert = [](EState *, ResultRelInfo *inlet, TupleTableSlot *row,
                                    TupleTableSlot *) {
        static_cast<InletWriter *>(inlet->ri_FdwState)->add(row);
        return row;
    };
    routine->EndForeignModify = end;
    routine->EndForeignInsert = end;
    PG_RETURN_POINTER(routine);
}

} // namespace advisory_ingest
