#include "stream/target_rights.h"

#include "server/list.h"

namespace advisory_ingest {

namespace {

constexpr const char *policy_source = "row-level security policy";

void require_grants(const Target &target) {
    const Oid role = GetUserId();
    if (!compat::may_use_schema(target.schema(), role))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_SCHEMA, get_namespace_name(target.schema()));
    const auto may_insert = [&](const TargetColumn &column) {
        return pg_attribute_aclcheck(target.table(), column.number, role, ACL_INSERT) ==
               ACLCHECK_OK;
    };
    if (pg_class_aclcheck(target.table(), role, ACL_INSERT) != ACLCHECK_OK &&
        !std::ranges::all_of(target.key(), may_insert))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(target.table()));
}

bool applies_to_callers_inserts(const RowSecurityPolicy &policy) {
    const std::span roles(reinterpret_cast<const Oid *>(ARR_DATA_PTR(policy.roles)),
                          ARR_DIMS(policy.roles)[0]);
    return (policy.polcmd == '*' || policy.polcmd == ACL_INSERT_CHR) &&
           std::ranges::any_of(roles, [](Oid role) {
               return role == ACL_ID_PUBLIC || has_privs_of_role(GetUserId(), role);
           });
}

Expr *constant(bool value) {
    return reinterpret_cast<Expr *>(makeBoolConst(value, false));
}

// What a new row must satisfy: any permissive policy, and every restrictive one.
Expr *insert_condition(Relation table) {
    List *permissive = lappend(NIL, constant(false));
    List *restrictive = NIL;
    for (const ListCell &cell : cells(table->rd_rsdesc->policies)) {
        const auto &policy = *static_cast<const RowSecurityPolicy *>(cell.ptr_value);
        const Expr *check =
            policy.with_check_qual != nullptr ? policy.with_check_qual : policy.qual;
        if (check == nullptr || !applies_to_callers_inserts(policy))
            continue;
        List *&group = policy.permissive ? permissive : restrictive;
        group = lappend(group, copyObjectImpl(check));
    }
    return make_andclause(lappend(restrictive, make_orclause(permissive)));
}

} // namespace

TargetRights::TargetRights(const Target &target, bool has_rows)
    : target_(target), has_rows_(has_rows) {
    require_grants(target);
    if (check_enable_rls(target.table(), InvalidOid, false) != RLS_ENABLED)
        return;
    Relation table = table_open(target.table(), NoLock);
    Expr *condition = insert_condition(table);
    table_close(table, NoLock);
    plan_policy(on_key_alone(condition));
}

// Replaces each term that reads a column outside the key by a constant.
// NOLINTNEXTLINE(misc-no-recursion): checks the stack.
Expr *TargetRights::on_key_alone(Expr *condition) {
    check_stack_depth();
    if (is_andclause(condition) || is_orclause(condition)) {
        List *terms = NIL;
        for (const ListCell &term : cells(castNode(BoolExpr, condition)->args))
            terms = lappend(terms, on_key_alone(static_cast<Expr *>(term.ptr_value)));
        return makeBoolExpr(castNode(BoolExpr, condition)->boolop, terms, -1);
    }
    for (const ListCell &cell : cells(pull_vars_of_level(reinterpret_cast<Node *>(condition), 0))) {
        const auto column = std::ranges::find(target_.key(), lfirst_node(Var, &cell)->varattno,
                                              &TargetColumn::number);
        if (column == target_.key().end()) {
            reads_other_columns_ = true;
            return constant(has_rows_);
        }
        parts_read_.push_back(column - target_.key().begin());
    }
    return condition;
}

// SELECT condition, with a parameter for each key column. It is built as a tree: as text, its names
// would be looked up again, with the caller's path and rights.
void TargetRights::plan_policy(Expr *condition) {
    List *parameters = NIL;
    key_ = makeParamList(static_cast<int>(target_.key().size()));
    for (const TargetColumn &column : target_.key()) {
        Param *parameter = makeNode(Param);
        parameter->paramkind = PARAM_EXTERN;
        parameter->paramid = list_length(parameters) + 1;
        parameter->paramtype = column.type.type;
        parameter->paramtypmod = column.type.typmod;
        parameter->paramcollid = column.collation;
        key_->params[parameter->paramid - 1] = {0, false, 0, column.type.type};
        parameters = lappend(parameters, makeTargetEntry(reinterpret_cast<Expr *>(parameter),
                                                         column.number, nullptr, false));
    }
    Node *test = compat::replace_columns(reinterpret_cast<Node *>(condition), parameters);

    Query *query = makeNode(Query);
    query->commandType = CMD_SELECT;
    query->canSetTag = true;
    query->jointree = makeFromExpr(NIL, nullptr);
    query->targetList =
        lappend(NIL, makeTargetEntry(reinterpret_cast<Expr *>(test), 1, nullptr, false));
    query->hasSubLinks = checkExprHasSubLink(test);
    AcquireRewriteLocks(query, true, false);
    policy_ = pg_plan_query(linitial_node(Query, QueryRewrite(query)), policy_source, 0, nullptr);
}

void TargetRights::evaluate_policy(Key key) {
    // A batch tends to be one tenant's.
    if (key_has_passed_ && std::ranges::all_of(parts_read_, [&](size_t part) {
            const ParamExternData &last = key_->params[part];
            const TypeCacheEntry &type = *lookup_type_cache(last.ptype, 0);
            return datumIsEqual(key[part], last.value, type.typbyval, type.typlen);
        }))
        return;
    key_has_passed_ = false;
    for (size_t part = 0; part < key.size(); part++)
        key_->params[part].value = key[part];

    const auto note_result = [&](TupleTableSlot *row) {
        bool is_null = false;
        key_has_passed_ = DatumGetBool(slot_getattr(row, 1, &is_null)) && !is_null;
    };
    Receiver receiver(note_result);
    PushActiveSnapshot(GetTransactionSnapshot());
    QueryDesc *run = CreateQueryDesc(policy_, policy_source, GetActiveSnapshot(), InvalidSnapshot,
                                     &receiver, key_, nullptr, 0);
    ExecutorStart(run, 0);
    compat::run_executor(run);
    ExecutorFinish(run);
    ExecutorEnd(run);
    FreeQueryDesc(run);
    PopActiveSnapshot();

    if (!key_has_passed_)
        ereport(
            ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("key violates row-level security policy for table \"%s\"",
                   get_rel_name(target_.table())),
            reads_other_columns_ && !has_rows_
                ? errhint("A policy reads columns outside the key, which a claim does not have. "
                          "Send the whole row with ingest_rows().")
                : 0);
}

} // namespace advisory_ingest
