#include "server/row_security.h"

#include "server/expression.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

constexpr const char *source_text = "row-level security policy";

bool applies_to_caller(const RowSecurityPolicy &policy, char command) {
    const std::span roles(reinterpret_cast<const Oid *>(ARR_DATA_PTR(policy.roles)),
                          ARR_DIMS(policy.roles)[0]);
    return (policy.polcmd == '*' || policy.polcmd == command) &&
           std::ranges::any_of(roles, [](Oid role) {
               return role == ACL_ID_PUBLIC || has_privs_of_role(GetUserId(), role);
           });
}

// The row is $1, and its tableoid $2.
Node *from_parameters(Var *column, replace_rte_variables_context *context) {
    if (column->varattno == TableOidAttributeNumber)
        return make_parameter(PARAM_EXTERN, 2, OIDOID);
    if (column->varattno < 0)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot apply a policy that reads a system column other than tableoid"));
    Node *row =
        make_parameter(PARAM_EXTERN, 1, static_cast<TupleDesc>(context->callback_arg)->tdtypeid);
    if (column->varattno == InvalidAttrNumber)
        return row;
    FieldSelect *field = makeNode(FieldSelect);
    field->arg = reinterpret_cast<Expr *>(row);
    field->fieldnum = column->varattno;
    field->resulttype = column->vartype;
    field->resulttypmod = column->vartypmod;
    field->resultcollid = column->varcollid;
    return reinterpret_cast<Node *>(field);
}

} // namespace

// Any permissive policy, and every restrictive one.
Expr *policy_condition(Relation table, char command) {
    List *permissive = lappend(NIL, makeBoolConst(false, false));
    List *restrictive = NIL;
    for (const RowSecurityPolicy *policy : items<RowSecurityPolicy>(table->rd_rsdesc->policies)) {
        const Expr *check = command == ACL_INSERT_CHR && policy->with_check_qual != nullptr
                                ? policy->with_check_qual
                                : policy->qual;
        if (check == nullptr || !applies_to_caller(*policy, command))
            continue;
        List *&group = policy->permissive ? permissive : restrictive;
        group = lappend(group, copyObjectImpl(check));
    }
    return make_andclause(lappend(restrictive, make_orclause(permissive)));
}

// SELECT expression. It is built as a tree: as text, its names would be looked up again, with the
// caller's path and rights.
RowExpression::RowExpression(Relation table, Expr *expression)
    : description_(CreateTupleDescCopy(RelationGetDescr(table))) {
    Query *query = makeNode(Query);
    query->commandType = CMD_SELECT;
    query->canSetTag = true;
    query->jointree = makeFromExpr(NIL, nullptr);
    Node *value = replace_rte_variables(
        compat::expand_virtual_columns(reinterpret_cast<Node *>(expression), table), 1, 0,
        from_parameters, description_, nullptr);
    query->targetList =
        lappend(NIL, makeTargetEntry(reinterpret_cast<Expr *>(value), 1, nullptr, false));
    query->hasSubLinks = checkExprHasSubLink(value);
    AcquireRewriteLocks(query, true, false);
    plan_ = pg_plan_query(linitial_node(Query, QueryRewrite(query)), source_text, 0, nullptr);
}

NullableDatum RowExpression::evaluate(Datum *values, bool *nulls, Oid stored_in) const {
    ParamListInfo parameters = makeParamList(2);
    ParamExternData *slots = parameters->params;
    slots[0] = {HeapTupleGetDatum(heap_form_tuple(description_, values, nulls)), false, 0,
                description_->tdtypeid};
    slots[1] = {ObjectIdGetDatum(stored_in), false, 0, OIDOID};

    NullableDatum result{};
    const auto keep = [&, context = CurrentMemoryContext](TupleTableSlot *row) {
        const Datum value = slot_getattr(row, 1, &result.isnull);
        const auto *type = TupleDescAttr(row->tts_tupleDescriptor, 0);
        if (!result.isnull)
            result.value =
                in_context(context, [&] { return datumCopy(value, type->attbyval, type->attlen); });
    };
    Receiver receiver(keep);
    QueryDesc *run = CreateQueryDesc(plan_, source_text, GetActiveSnapshot(), InvalidSnapshot,
                                     &receiver, parameters, nullptr, 0);
    ExecutorStart(run, 0);
    compat::run_executor(run);
    ExecutorFinish(run);
    ExecutorEnd(run);
    FreeQueryDesc(run);
    return result;
}

} // namespace advisory_ingest
