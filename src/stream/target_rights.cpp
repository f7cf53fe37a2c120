#include "stream/target_rights.h"

#include "server/rights.h"

namespace advisory_ingest {

namespace {

void require_grants(const Target &target) {
    if (!compat::may_use_schema(target.schema(), GetUserId()))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_SCHEMA, get_namespace_name(target.schema()));
    if (!may_insert(target.table(), mapped(target.key(), &SettableColumn::number)))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(target.table()));
}

} // namespace

TargetRights::TargetRights(const Target &target, bool has_rows)
    : target_(target), has_rows_(has_rows) {
    require_grants(target);
    if (check_enable_rls(target.table(), InvalidOid, false) != RLS_ENABLED)
        return;
    Relation table = table_open(target.table(), NoLock);
    policy_ = create<RowExpression>(table, on_key_alone(policy_condition(table, ACL_INSERT_CHR)));
    scratch_ = create_scratch_context();
    values_ = allocate_zeroed<Datum>(RelationGetNumberOfAttributes(table));
    nulls_ = allocate<bool>(values_.size());
    std::ranges::fill(nulls_, true);
    table_close(table, NoLock);
}

// Replaces each term that reads a column outside the key by a constant.
// NOLINTNEXTLINE(misc-no-recursion): checks the stack.
Expr *TargetRights::on_key_alone(Expr *condition) {
    check_stack_depth();
    if (is_andclause(condition) || is_orclause(condition)) {
        List *terms = NIL;
        for (Expr *term : items<Expr>(castNode(BoolExpr, condition)->args))
            terms = lappend(terms, on_key_alone(term));
        return makeBoolExpr(castNode(BoolExpr, condition)->boolop, terms, -1);
    }
    for (const Var *read : items<Var>(pull_vars_of_level(reinterpret_cast<Node *>(condition), 0))) {
        const auto column =
            std::ranges::find(target_.key(), read->varattno, &SettableColumn::number);
        if (column == target_.key().end()) {
            reads_other_columns_ = true;
            return reinterpret_cast<Expr *>(makeBoolConst(has_rows_, false));
        }
        parts_read_.push_back(column - target_.key().begin());
    }
    return condition;
}

void TargetRights::evaluate_policy(Key key) {
    // A batch tends to be one tenant's.
    if (key_has_passed_ && std::ranges::all_of(parts_read_, [&](size_t part) {
            const SettableColumn &column = target_.key()[part];
            const TypeCacheEntry &type = *lookup_type_cache(column.type.type, 0);
            return datumIsEqual(key[part], values_[column.number - 1], type.typbyval, type.typlen);
        }))
        return;
    key_has_passed_ = false;
    for (const size_t part : parts_read_) {
        values_[target_.key()[part].number - 1] = key[part];
        nulls_[target_.key()[part].number - 1] = false;
    }
    PushActiveSnapshot(GetTransactionSnapshot());
    in_scratch(scratch_, [&] {
        key_has_passed_ = policy_->is_true(values_.data(), nulls_.data(), target_.table());
    });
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
