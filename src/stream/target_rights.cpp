#include "stream/target_rights.h"

#include "server/rights.h"
#include "server/scopes.h"
#include "stream/rejects.h"

namespace advisory_ingest {

namespace {

void require_grants(const Target &target) {
    if (!compat::may_use_schema(target.schema(), GetUserId()))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_SCHEMA, get_namespace_name(target.schema()));
    if (!may_insert(target.table(), mapped(target.key(), &SettableColumn::number)))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(target.table()));
}

// Replaces each term that reads a column which is not known by that constant.
// NOLINTNEXTLINE(misc-no-recursion): checks the stack.
Expr *on_known_columns(Expr *condition, FunctionRef<bool(AttrNumber)> is_known, bool otherwise) {
    check_stack_depth();
    if (is_andclause(condition) || is_orclause(condition)) {
        List *terms = NIL;
        for (Expr *term : items<Expr>(castNode(BoolExpr, condition)->args))
            terms = lappend(terms, on_known_columns(term, is_known, otherwise));
        return makeBoolExpr(castNode(BoolExpr, condition)->boolop, terms, -1);
    }
    for (const Var *read : items<Var>(pull_vars_of_level(reinterpret_cast<Node *>(condition), 0)))
        if (!is_known(read->varattno))
            return reinterpret_cast<Expr *>(makeBoolConst(otherwise, false));
    return condition;
}

bool passes_policies(Relation table, std::span<const Cell> row, std::span<const AttrNumber> sent) {
    const auto values = allocate_zeroed<Datum>(RelationGetNumberOfAttributes(table));
    const auto nulls = allocate<bool>(values.size());
    std::ranges::fill(nulls, true);
    for (size_t i = 0; i < row.size(); i++) {
        values[sent[i] - 1] = row[i].value;
        nulls[sent[i] - 1] = row[i].is_null;
    }
    const auto is_sent = [&](AttrNumber column) { return contains(sent, column); };
    bool passes = false;
    in_subtransaction(is_fault_of_input, [&] {
        PushActiveSnapshot(GetTransactionSnapshot());
        passes = RowExpression(table, on_known_columns(policy_condition(table, ACL_INSERT_CHR),
                                                       is_sent, false))
                     .is_true(values.data(), nulls.data(), RelationGetRelid(table));
        PopActiveSnapshot();
        return false;
    });
    return passes;
}

} // namespace

bool may_insert_row(const Target &target, std::span<const Cell> row) {
    bool may = false;
    in_scratch([&] {
        const Vector<AttrNumber> sent =
            mapped(row, [&](const Cell &cell) { return target.columns()[cell.column].number; });
        may = may_insert(target.table(), sent);
        if (!may || !policies_apply(target.table()))
            return;
        Relation table = table_open(target.table(), NoLock);
        // Policies see the row as such a trigger has left it.
        may = !target.has_row_trigger(TRIGGER_TYPE_BEFORE) && passes_policies(table, row, sent);
        table_close(table, NoLock);
    });
    return may;
}

bool may_insert_every_row(const Target &target) {
    return pg_class_aclcheck(target.table(), GetUserId(), ACL_INSERT) == ACLCHECK_OK &&
           !policies_apply(target.table());
}

TargetRights::TargetRights(const Target &target, bool has_rows) : target_(target) {
    require_grants(target);
    if (check_enable_rls(target.table(), InvalidOid, false) != RLS_ENABLED)
        return;
    Relation table = table_open(target.table(), NoLock);
    const auto is_in_key = [&](AttrNumber number) {
        const auto column = std::ranges::find(target.key(), number, &SettableColumn::number);
        if (column == target.key().end())
            lacks_columns_ = !has_rows;
        else
            parts_read_.push_back(column - target.key().begin());
        return column != target.key().end();
    };
    policy_ = create<RowExpression>(
        table, on_known_columns(policy_condition(table, ACL_INSERT_CHR), is_in_key, has_rows));
    scratch_ = create_scratch_context();
    values_ = allocate_zeroed<Datum>(RelationGetNumberOfAttributes(table));
    nulls_ = allocate<bool>(values_.size());
    std::ranges::fill(nulls_, true);
    table_close(table, NoLock);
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
            lacks_columns_
                ? errhint("A policy reads columns outside the key, which a claim does not have. "
                          "Send the whole row with ingest_rows().")
                : 0);
}

} // namespace advisory_ingest
