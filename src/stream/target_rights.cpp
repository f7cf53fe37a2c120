#include "stream/target_rights.h"

#include "server/list.h"

namespace advisory_ingest {

namespace {

constexpr size_t max_kept_statements = 16;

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

Statement &PolicyStatements::for_sql(const char *sql, std::span<const Oid> types) {
    if (const Kept *kept = std::ranges::find(kept_, sql, &Kept::sql); kept != kept_.end())
        return *kept->statement;
    if (kept_.size() == max_kept_statements)
        return *Statement::make(sql, types);
    in_context(context_, [&] { kept_.push_back({pstrdup(sql), Statement::make(sql, types)}); });
    return *kept_.back().statement;
}

TargetRights::TargetRights(const Target &target, PolicyStatements &statements, bool has_rows)
    : target_(target), has_rows_(has_rows) {
    require_grants(target);
    if (check_enable_rls(target.table(), InvalidOid, false) != RLS_ENABLED)
        return;
    Relation table = table_open(target.table(), NoLock);
    prepare_policy(table, statements);
    table_close(table, NoLock);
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

// The text is made anew for each call, so that its names are right for the present search_path.
//   SELECT condition FROM (SELECT $1 AS key_column, ...) AS target
void TargetRights::prepare_policy(Relation table, PolicyStatements &statements) {
    const char *condition =
        deparse_expression(reinterpret_cast<Node *>(on_key_alone(insert_condition(table))),
                           deparse_context_for("target", target_.table()), true, false);
    Vector<Oid> types;
    const char *key = comma_list(target_.key(), [&](const TargetColumn &column) {
        types.push_back(column.type.type);
        return psprintf(
            "$%zu%s%s AS %s", types.size(), OidIsValid(column.collation) ? " COLLATE " : "",
            OidIsValid(column.collation) ? generate_collation_name(column.collation) : "",
            quote_identifier(column.name));
    });
    policy_ = &statements.for_sql(psprintf("SELECT %s FROM (SELECT %s) AS target", condition, key),
                                  types);
}

void TargetRights::evaluate_policy(Key key) {
    // A batch tends to be one tenant's.
    if (!last_passed_.empty() && std::ranges::all_of(parts_read_, [&](size_t part) {
            const TypeCacheEntry &type = *lookup_type_cache(target_.key()[part].type.type, 0);
            return datumIsEqual(key[part], last_passed_[part], type.typbyval, type.typlen);
        }))
        return;

    bool passes = false;
    with_spi([&] {
        policy_->run(key, {});
        passes = DatumGetBool(result_field(0, 0).value_or(BoolGetDatum(false)));
    });
    if (!passes)
        ereport(
            ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("key violates row-level security policy for table \"%s\"",
                   get_rel_name(target_.table())),
            reads_other_columns_ && !has_rows_
                ? errhint("A policy reads columns outside the key, which a claim does not have. "
                          "Send the whole row with ingest_rows().")
                : 0);
    if (last_passed_.empty())
        last_passed_ = allocate<Datum>(key.size());
    std::ranges::copy(key, last_passed_.begin());
}

} // namespace advisory_ingest
