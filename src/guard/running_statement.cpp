#include "guard/running_statement.h"

#include "catalog/guard_definition.h"
#include "server/list.h"

namespace advisory_ingest::guard {

namespace {

// The server hands a trigger no way to its statement but the memory context of the statement's
// EState, in which that is the first allocation. Where it lies is measured on one of our own. Null
// for any other context, as that of COPY.
EState *executor_state_in(MemoryContext context) {
    static const char *name = nullptr;
    static ptrdiff_t offset = 0;
    if (name == nullptr) {
        EState *sample = CreateExecutorState();
        offset = reinterpret_cast<char *>(sample) - reinterpret_cast<char *>(sample->es_query_cxt);
        name = sample->es_query_cxt->name;
        FreeExecutorState(sample);
    }
    if (context->name != name)
        return nullptr;
    auto *state = reinterpret_cast<EState *>(reinterpret_cast<char *>(context) + offset);
    if (offset < 0 || offset + sizeof(EState) > ALLOCSET_DEFAULT_INITSIZE || !IsA(state, EState) ||
        state->es_query_cxt != context)
        elog(ERROR, "could not find the statement that has fired the guard");
    return state;
}

ResultRelInfo *result_relation(const EState &state, const TriggerData &event) {
    for (const List *relations :
         {state.es_tuple_routing_result_relations, state.es_opened_result_relations})
        for (const ListCell &cell : cells(relations))
            if (auto *result = static_cast<ResultRelInfo *>(lfirst(&cell));
                result->ri_RelationDesc == event.tg_relation && result->ri_TrigDesc != nullptr)
                for (int i = 0; i < result->ri_TrigDesc->numtriggers; i++)
                    if (&result->ri_TrigDesc->triggers[i] == event.tg_trigger)
                        return result;
    elog(ERROR, "could not find the table that has fired the guard");
    pg_unreachable();
}

bool deletes_from(const EState &state, Oid guarded) {
    return std::ranges::any_of(cells(compat::tables_deleted_from(state)),
                               [&](const ListCell &cell) {
                                   return table_and_ancestors(lfirst_oid(&cell)).back() == guarded;
                               });
}

} // namespace

RunningStatement::RunningStatement(const TriggerData &event, const FmgrInfo &call, Oid guarded)
    : state_(executor_state_in(call.fn_mcxt)),
      result_(state_ != nullptr ? result_relation(*state_, event) : nullptr),
      only_inserts_(state_ == nullptr || (bms_is_empty(ExecGetUpdatedCols(result_, state_)) &&
                                          !deletes_from(*state_, guarded))) {}

void RunningStatement::check_policies(TupleTableSlot *row) const {
    if (result_ == nullptr || result_->ri_WithCheckOptions == NIL)
        return;
    if (const TupleConstr *constraints = RelationGetDescr(result_->ri_RelationDesc)->constr;
        constraints != nullptr && constraints->has_generated_stored)
        ExecComputeStoredGenerated(result_, state_, row, CMD_INSERT);
    ExecWithCheckOptions(WCO_RLS_INSERT_CHECK, result_, row, state_);
}

} // namespace advisory_ingest::guard
