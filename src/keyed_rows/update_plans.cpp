#include "keyed_rows/update_plans.h"

#include "server/catalog.h"
#include "server/scopes.h"

namespace advisory_ingest::keyed_rows {

namespace {

// Callers choose the sets of columns, so there could be any number of them.
constexpr size_t max_kept_plans = 128;

// The target of an UPDATE is the first in its range table.
constexpr int target_entry = 1;

// What the partition's own bound asks of the target's rows. The server's copy of its whole
// constraint will not do: under a default partition, that outlasts the removal of a sibling.
const List *bound_of(Oid partition, Oid parent_id, Relation target) {
    HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(partition));
    const std::optional<Datum> bound = varying_field(RELOID, row, Anum_pg_class_relpartbound);
    if (!bound)
        elog(ERROR, "relation %u has no partition bound", partition);
    auto *spec = static_cast<PartitionBoundSpec *>(stringToNode(TextDatumGetCString(*bound)));
    ReleaseSysCache(row);
    Relation parent = table_open(parent_id, AccessShareLock);
    const List *parts = map_partition_varattnos(get_qual_from_partbound(parent, spec), target_entry,
                                                target, parent);
    table_close(parent, NoLock);
    return parts;
}

// Always true. It has the statement parsed again when the relation changes, since a plan depends on
// each OID that it has.
NullTest *dependency_on(Oid relation) {
    Const *name = makeConst(REGCLASSOID, -1, InvalidOid, sizeof(Oid), ObjectIdGetDatum(relation),
                            false, true);
    NullTest *test = makeNode(NullTest);
    test->arg = &name->xpr;
    test->nulltesttype = IS_NOT_NULL;
    return test;
}

// As a tree, since its text would lose collations. The parser assigns those anew, so a part that
// this would change is left out, which costs only pruning.
Node *partition_constraint(ParseState *parser, Oid scope) {
    List *parts = lappend(NIL, makeBoolConst(true, false));
    for (Oid level = scope; level != RelationGetRelid(parser->p_target_relation);) {
        const Oid parent = get_partition_parent(level, true);
        for (const Node *part : items(bound_of(level, parent, parser->p_target_relation))) {
            auto *copy = static_cast<Node *>(copyObjectImpl(part));
            assign_expr_collations(parser, copy);
            if (equal(copy, part))
                parts = lappend(parts, copy);
        }
        parts = lappend(parts, dependency_on(std::exchange(level, parent)));
    }
    return reinterpret_cast<Node *>(make_ands_explicit(parts));
}

// The parser's own reference to a system column would need a right that no grant on the table's
// columns gives.
Node *resolve_name(ParseState *parser, ColumnRef *reference) {
    if (list_length(reference->fields) == 1)
        return partition_constraint(parser, *static_cast<const Oid *>(parser->p_ref_hook_state));
    if (!IsA(llast(reference->fields), String))
        return nullptr;
    const std::string_view name = strVal(llast(reference->fields));
    const auto column = [](AttrNumber number, Oid type) {
        return reinterpret_cast<Node *>(makeVar(target_entry, number, type, -1, InvalidOid, 0));
    };
    return name == "ctid"       ? column(SelfItemPointerAttributeNumber, TIDOID)
           : name == "tableoid" ? column(TableOidAttributeNumber, OIDOID)
                                : nullptr;
}

void set_up_parser(ParseState *parser, void *scope) {
    parser->p_pre_columnref_hook = resolve_name;
    parser->p_ref_hook_state = scope;
}

// A plan that was made while the table was tiny would otherwise read all of it for each row.
void prefer_fetching_by_position() {
    set_locally("random_page_cost", "0");
    set_locally("enable_tidscan", "on");
    set_locally("enable_nestloop", "on");
}

// That still leaves a scan of a hash partition that was empty. This does not, but it would spoil
// the plans of a policy's subqueries.
void insist_on_fetching_by_position() {
    prefer_fetching_by_position();
    set_locally("enable_seqscan", "off");
}

Oid equality_of(Oid type) {
    return lookup_type_cache(type, TYPECACHE_EQ_OPR)->eq_opr;
}

UpdatePlan make_plan(Relation table, const UpdateForm &form) {
    TupleDesc input = CreateTemplateTupleDesc(3 + bms_num_members(form.assigned) +
                                              bms_num_members(form.compared));
    AttrNumber width = 0;
    const auto add_input = [&](const char *name, Oid type) {
        TupleDescInitEntry(input, ++width, name, type, -1, 0);
        return psprintf("input.%s", name);
    };
    add_input("ordinal", INT8OID);
    add_input("partition", OIDOID);
    add_input("position", TIDOID);

    StringInfoData sql;
    initStringInfo(&sql);
    appendStringInfo(&sql, "UPDATE %s%s AS target",
                     table->rd_rel->relkind == RELKIND_RELATION ? "ONLY " : "",
                     qualified_name(RelationGetRelid(table)));
    const char *separator = " SET ";
    for (int number = -1; (number = bms_next_member(form.assigned, number)) >= 0;) {
        const auto *column = TupleDescAttr(RelationGetDescr(table), number - 1);
        appendStringInfo(&sql, "%s%s = %s", std::exchange(separator, ", "),
                         quote_identifier(NameStr(column->attname)),
                         add_input(psprintf("v%d", number), column->atttypid));
    }
    appendStringInfo(&sql,
                     " FROM %s AS input WHERE target.ctid OPERATOR(pg_catalog.=) input.position"
                     " AND target.tableoid OPERATOR(pg_catalog.=) input.partition AND in_scope",
                     UpdatePlan::input_name);
    for (int number = -1; (number = bms_next_member(form.compared, number)) >= 0;) {
        const auto *column = TupleDescAttr(RelationGetDescr(table), number - 1);
        appendStringInfoString(&sql, " AND ");
        generate_operator_clause(
            &sql, psprintf("target.%s", quote_identifier(NameStr(column->attname))),
            column->atttypid, equality_of(column->atttypid),
            add_input(psprintf("k%d", number), column->atttypid), column->atttypid);
        TupleDescInitEntryCollation(input, width, column->attcollation);
    }
    appendStringInfo(&sql,
                     " RETURNING ROW(target.*)::%s, input.ordinal, target.tableoid, target.ctid",
                     format_type_be_qualified(table->rd_rel->reltype));
    const auto set_up_planner = form.compared == nullptr || table->rd_rel->relrowsecurity
                                    ? prefer_fetching_by_position
                                    : insist_on_fetching_by_position;
    return {
        {form.scope, bms_copy(form.assigned), bms_copy(form.compared)},
        input,
        Statement::make_with(sql.data, {set_up_parser, create<Oid>(form.scope), set_up_planner})};
}

} // namespace

int UpdateForm::compare(const UpdateForm &other) const {
    if (scope != other.scope)
        return scope < other.scope ? -1 : 1;
    const int order = bms_compare(assigned, other.assigned);
    return order != 0 ? order : bms_compare(compared, other.compared);
}

UpdatePlans &UpdatePlans::of(Oid table) {
    return cached<UpdatePlans>(table, [&](Dependencies &dependencies) {
        dependencies.add(table);
        return create<UpdatePlans>();
    });
}

std::pair<Oid, const Bitmapset *> UpdatePlans::scope_of(const KeyedTable &keyed, Oid partition) {
    const Oid table = keyed.table();
    std::pair<Oid, const Bitmapset *> scope{partition, nullptr};
    Bitmapset *keys = nullptr;
    for (Oid level = partition; level != table;) {
        level = keyed.partitions().parents.size() == 1 ? table : get_partition_parent(level, true);
        Relation parent = table_open(level, AccessShareLock);
        const PartitionKeyData &key = *RelationGetPartitionKey(parent);
        for (const AttrNumber number : std::span(key.partattrs, key.partnatts))
            if (number != InvalidAttrNumber && OidIsValid(equality_of(get_atttype(level, number))))
                keys = bms_add_member(keys, get_attnum(table, get_attname(level, number, false)));
        if (key.strategy == PARTITION_STRATEGY_HASH)
            scope = {level, bms_copy(keys)};
        table_close(parent, NoLock);
    }
    return scope;
}

UpdatePlan UpdatePlans::plan_for(Relation table, const UpdateForm &form) {
    for (const UpdatePlan &plan : plans_)
        if (plan.form.compare(form) == 0)
            return plan;
    if (plans_.size() == max_kept_plans)
        return make_plan(table, form);
    in_context(context_, [&] { plans_.push_back(make_plan(table, form)); });
    return plans_.back();
}

} // namespace advisory_ingest::keyed_rows
