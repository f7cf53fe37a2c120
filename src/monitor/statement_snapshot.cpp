#include "monitor/statement_snapshot.h"

#include "server/list.h"

namespace advisory_ingest {

namespace {

// The client's own SELECT, if its plan calls the function directly. A cursor has a name.
QueryDesc *calling_statement(FunctionCallInfo fcinfo) {
    const auto *result = reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo);
    Portal portal = ActivePortal;
    const bool is_direct = portal != nullptr && portal->name[0] == '\0' &&
                           portal->strategy == PORTAL_ONE_SELECT && portal->queryDesc != nullptr &&
                           portal->queryDesc->estate == result->econtext->ecxt_estate &&
                           portal->resowner == CurrentResourceOwner;
    return is_direct ? portal->queryDesc : nullptr;
}

// A plan lists what it depends on: its tables, and the functions that are not built in.
bool uses_nothing_but(const PlannedStmt &plan, Oid function) {
    const uint32 hash = GetSysCacheHashValue1(PROCOID, ObjectIdGetDatum(function));
    for (const ListCell &cell : cells(plan.invalItems)) {
        const auto *item = static_cast<const PlanInvalItem *>(cell.ptr_value);
        if (item->cacheId != PROCOID || item->hashValue != hash)
            return false;
    }
    return plan.relationOids == NIL;
}

} // namespace

StatementSnapshot StatementSnapshot::give_up(FunctionCallInfo fcinfo) {
    StatementSnapshot result;
    QueryDesc *statement = calling_statement(fcinfo);
    if (statement == nullptr || IsolationUsesXactSnapshot() || IsInParallelMode() ||
        !uses_nothing_but(*statement->plannedstmt, fcinfo->flinfo->fn_oid) ||
        GetActiveSnapshot() != statement->snapshot)
        return result;

    UnregisterSnapshot(std::exchange(statement->estate->es_snapshot, InvalidSnapshot));
    UnregisterSnapshot(std::exchange(statement->snapshot, InvalidSnapshot));
    PopActiveSnapshot();
    result.statement_ = statement;
    return result;
}

void StatementSnapshot::take_again() const {
    if (statement_ == nullptr)
        return;
    PushActiveSnapshot(GetTransactionSnapshot());
    statement_->snapshot = RegisterSnapshot(GetActiveSnapshot());
    statement_->estate->es_snapshot = RegisterSnapshot(GetActiveSnapshot());
}

} // namespace advisory_ingest
