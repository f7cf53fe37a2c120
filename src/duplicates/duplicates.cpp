#include "duplicates/duplicates.h"

#include "catalog/guard_definition.h"
#include "keys/index_key.h"
#include "server/catalog.h"
#include "server/neighbours.h"
#include "server/rights.h"
#include "server/row_security.h"
#include "server/scopes.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

const char *operator_sql(Relation index, int column, int16 strategy) {
    const Oid type = index->rd_opcintype[column];
    const Oid member = get_opfamily_member(index->rd_opfamily[column], type, type, strategy);
    const Oid schema =
        catalog_field(OPEROID, member, &FormData_pg_operator::oprnamespace).value_or(0);
    if (!OidIsValid(schema))
        elog(ERROR, "index \"%s\" lacks an operator", RelationGetRelationName(index));
    return psprintf("OPERATOR(%s.%s)", quote_identifier(get_namespace_name(schema)),
                    get_opname(member));
}

// A caller with fewer rights stays itself: it may own a partition, whose code the planner can run.
Oid role_for(Oid table) {
    const Oid owner = owner_of(table);
    if (!OidIsValid(owner))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("relation with OID %u does not exist", table));
    return has_privs_of_role(GetUserId(), owner) && compat::may_become(owner) ? owner : GetUserId();
}

// The owner sees all rows if the caller would, even where policies are forced on it. Its code gains
// nothing by that: the server sets the same flag for whatever a foreign key's action runs.
template <typename Body>
void as_owner_of(Oid table, bool sees_all_rows, Body body) {
    const bool lifts_policies =
        sees_all_rows && class_field(table, &FormData_pg_class::relforcerowsecurity) == true;
    as_role(role_for(table), body, lifts_policies ? SECURITY_NOFORCE_RLS : 0);
}

// A cast of a user's type is its owner's code, and that need not be the table's owner.
const char *as_text(const KeySql &key, const char *names) {
    if (key.columns.size() > 1)
        return psprintf("ROW(%s)::text", names);
    return key.columns[0].type < FirstNormalObjectId
               ? "k1::text"
               : "CASE WHEN k1 IS DISTINCT FROM NULL THEN concat(k1) END";
}

// SELECT k1::text, copies FROM (
//     SELECT value, count(*) FROM table WHERE predicate
//     GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 USING < OFFSET 0) AS keys (k1, copies)
// WHERE k1 IS NOT NULL
//
// GROUP BY takes its equality from USING. OFFSET keeps the test for nulls from evaluating the key
// before the predicate has passed the row.
const char *duplicates_query(const KeySql &key, bool typed) {
    const auto each = [&](auto spell) {
        int number = 0;
        return comma_list(key.columns,
                          [&](const KeySql::Column &column) { return spell(column, ++number); });
    };
    const char *names = each([](auto &, int number) { return psprintf("k%d", number); });
    return psprintf(
        "SELECT %s, copies%s FROM (SELECT %s, count(*) FROM %s WHERE %s"
        " GROUP BY %s HAVING count(*) > 1 ORDER BY %s OFFSET 0) AS keys (%s, copies) WHERE %s",
        as_text(key, names), typed ? psprintf(", %s", names) : "",
        each([](auto &column, int) { return column.value; }), qualified_name(key.table),
        key.predicate, each([](auto &, int number) { return psprintf("%d", number); }),
        each([](auto &column, int number) {
            return psprintf("%d USING %s NULLS LAST", number, column.less);
        }),
        names, key.nulls_distinct ? psprintf("num_nulls(%s) = 0", names) : "true");
}

// In the active snapshot.
template <typename OnRow>
void for_each_duplicate(const KeySql &key, bool typed, OnRow on_row) {
    as_owner_of(key.table, true, [&] {
        for (const char *name : {"enable_indexscan", "enable_indexonlyscan", "enable_bitmapscan",
                                 "row_security", "jit"})
            set_locally(name, "off");
        set_locally("enable_seqscan", "on");
        set_locally("work_mem", psprintf("%d", maintenance_work_mem));
        set_locally("hash_mem_multiplier", "1");

        Receiver<OnRow> receiver(on_row);
        SPIExecuteOptions options{};
        options.read_only = true;
        options.dest = &receiver;
        with_spi([&] { SPI_execute_extended(duplicates_query(key, typed), &options); });
    });
}

void require_right_to_read(const KeySql &key) {
    const char *name = get_rel_name(key.table);
    require_schema_usage(key.table);
    if (!may_select(key.table, key.columns_read))
        aclcheck_error(ACLCHECK_NO_PRIV, get_relkind_objtype(get_rel_relkind(key.table)), name);
    if (policies_apply(key.table))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("row security could hide duplicates in table \"%s\"", name),
                errhint("Use a role to which the table's policies do not apply."));
    // The query would read it under the owner's user mapping.
    for (const Oid table : oids(find_all_inheritors(key.table, AccessShareLock, nullptr)))
        if (get_rel_relkind(table) == RELKIND_FOREIGN_TABLE)
            ereport(
                ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot look for duplicates in foreign table \"%s\"", get_rel_name(table)));
}

} // namespace

KeySql::KeySql(Oid index_id) : table(IndexGetRelation(index_id, true)) {
    // Either can be dropped while we wait for its lock.
    Relation relation = OidIsValid(table) ? try_table_open(table, AccessShareLock) : nullptr;
    Relation index = relation != nullptr ? try_relation_open(index_id, AccessShareLock) : nullptr;
    if (index == nullptr || index->rd_rel->relam != BTREE_AM_OID)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("%s is not a B-tree index",
                       value_as_text(ObjectIdGetDatum(index_id), REGCLASSOID)));
    if (RELATION_IS_OTHER_TEMP(relation))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot read temporary table \"%s\" of another session",
                       RelationGetRelationName(relation)));

    const std::optional<GuardDefinition> guard = guard_on(table, RelationGetRelationName(index));
    nulls_distinct = guard ? guard->nulls_distinct : !index->rd_index->indnullsnotdistinct;
    const KeyExpressions key = KeyExpressions::as_defined(index, relation);
    columns_read = key.columns_read();

    with_exact_output([&] {
        List *names = deparse_context_for(RelationGetRelationName(relation), table);
        const auto sql = [&](void *tree) {
            return deparse_expression(static_cast<Node *>(tree), names, false, false);
        };
        predicate = sql(make_ands_explicit(key.predicate));
        for (int i = 0; i < list_length(key.columns); i++) {
            auto *value = static_cast<Node *>(list_nth(key.columns, i));
            const Oid type = get_typtype(index->rd_opcintype[i]) == TYPTYPE_PSEUDO
                                 ? getBaseType(exprType(value))
                                 : index->rd_opcintype[i];
            const Oid collation = index->rd_indcollation[i];
            columns.push_back(
                {type,
                 psprintf("((%s)::%s%s%s)", sql(value), format_type_with_typemod(type, -1),
                          OidIsValid(collation) ? " COLLATE " : "",
                          OidIsValid(collation) ? generate_collation_name(collation) : ""),
                 operator_sql(index, i, BTLessStrategyNumber),
                 operator_sql(index, i, BTEqualStrategyNumber)});
        }
    });
    relation_close(index, AccessShareLock);
    table_close(relation, NoLock);
}

void find_duplicates(Oid index, const ReturnSetInfo &result) {
    const KeySql key(index);
    require_right_to_read(key);
    bool is_checked = false;
    for_each_duplicate(key, result.setDesc->natts > 2, [&](TupleTableSlot *row) {
        if (!std::exchange(is_checked, true))
            build_attrmap_by_position(row->tts_tupleDescriptor, result.setDesc,
                                      "the column definition list does not match the key");
        tuplestore_puttupleslot(result.setResult, row);
    });
}

int64 count_duplicate_rows(Oid index) {
    const KeySql key(index);
    int64 rows = 0;
    PushActiveSnapshot(GetLatestSnapshot());
    for_each_duplicate(key, false, [&](TupleTableSlot *row) {
        bool is_null = false;
        rows += DatumGetInt64(slot_getattr(row, 2, &is_null)) - 1;
    });
    PopActiveSnapshot();
    return rows;
}

uint64 run_as_owner(Oid table, const char *statement, const char *search_path) {
    // The clean-up knows a row by its place, which is not unique among shards.
    if (is_citus_table(table))
        require_own_rows(table, "remove_duplicates");
    uint64 rows = 0;
    const auto run = [&] {
        set_locally("search_path", search_path);
        with_spi([&] {
            if (SPI_execute(statement, false, 0) < 0)
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("cannot run this statement as a table's owner"));
            rows = SPI_processed;
        });
    };
    if (role_for(table) == GetUserId())
        with_fixed_search_path(run);
    else
        as_owner_of(table, !policies_apply(table), run);
    return rows;
}

} // namespace advisory_ingest
