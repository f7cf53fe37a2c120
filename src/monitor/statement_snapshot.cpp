#include "monitor/statement_snapshot.h"

#include "server/memory.h"

namespace advisory_ingest {

namespace {

// The client's own SELECT, which no other code has a hold on. A cursor has a name.
QueryDesc *clients_statement() {
    Portal portal = ActivePortal;
    const bool is_plain = portal != nullptr && portal->name[0] == '\0' &&
                          portal->strategy == PORTAL_ONE_SELECT &&
                          portal->resowner == CurrentResourceOwner;
    return is_plain ? portal->queryDesc : nullptr;
}

// A cast from text is not immutable, but it is how some drivers send an interval.
bool reads_no_data(Node *expression) {
    if (expression != nullptr && IsA(expression, CoerceViaIO))
        expression = reinterpret_cast<Node *>(castNode(CoerceViaIO, expression)->arg);
    return !contain_mutable_functions(expression);
}

// True if the node evaluates nothing that could read data before it asks its input for a row.
bool waits_for_input(Plan *plan) {
    switch (nodeTag(plan)) {
    case T_Agg:
    case T_Group:
    case T_Sort:
    case T_Unique:
        return true;
    case T_Limit:
        return reads_no_data(castNode(Limit, plan)->limitOffset) &&
               reads_no_data(castNode(Limit, plan)->limitCount);
    case T_Result:
        return castNode(Result, plan)->resconstantqual == nullptr;
    default:
        return false;
    }
}

// As in SELECT ... FROM f(), or SELECT f().
bool is_lone_call(Plan *plan) {
    if (IsA(plan, FunctionScan))
        return list_length(castNode(FunctionScan, plan)->functions) == 1;
    Plan *input = outerPlan(plan);
    return IsA(plan, ProjectSet) && list_length(plan->targetlist) == 1 && waits_for_input(input) &&
           outerPlan(input) == nullptr && input->targetlist == NIL;
}

// True if the call is the statement's only source of rows, and the first thing that it does.
bool starts_with(const QueryDesc &statement, FunctionCallInfo call) {
    PlanState *node = statement.planstate;
    while (node != nullptr && waits_for_input(node->plan))
        node = outerPlanState(node);
    const auto *result = reinterpret_cast<ReturnSetInfo *>(call->resultinfo);
    if (node == nullptr || node->ps_ExprContext != result->econtext || !is_lone_call(node->plan) ||
        statement.plannedstmt->subplans != NIL)
        return false;
    return std::ranges::all_of(items(castNode(FuncExpr, call->flinfo->fn_expr)->args),
                               reads_no_data);
}

} // namespace

void without_statement_snapshot(FunctionCallInfo fcinfo, FunctionRef<void()> body) {
    QueryDesc *statement = clients_statement();
    if (statement == nullptr || IsolationUsesXactSnapshot() || IsInParallelMode() ||
        !starts_with(*statement, fcinfo) || GetActiveSnapshot() != statement->snapshot)
        return body();

    UnregisterSnapshot(std::exchange(statement->estate->es_snapshot, InvalidSnapshot));
    UnregisterSnapshot(std::exchange(statement->snapshot, InvalidSnapshot));
    PopActiveSnapshot();
    body(); // an error ends the statement, which then needs no snapshot
    PushActiveSnapshot(GetTransactionSnapshot());
    statement->snapshot = RegisterSnapshot(GetActiveSnapshot());
    statement->estate->es_snapshot = RegisterSnapshot(GetActiveSnapshot());
}

} // namespace advisory_ingest
