// The SQL functions that list a table's duplicated keys, and those that the clean-up needs.
#include "catalog/guard_definition.h"
#include "catalog/indexes.h"
#include "duplicates/duplicates.h"
#include "keyed_rows/index_choice.h"
#include "keys/arguments.h"
#include "server/result.h"
#include "server/rights.h"
#include "server/statement.h"

using namespace advisory_ingest;

SQL_FUNCTION(advisory_ingest_find_duplicates) {
    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    find_duplicates(required_oid(fcinfo, 0, "index"),
                    *reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo));
    return 0;
}

SQL_FUNCTION(advisory_ingest_key_columns) {
    const ResultRows rows(fcinfo);
    const KeySql key(required_oid(fcinfo, 0, "index"));
    Relation table = table_open(key.table, NoLock);
    const char *oldest_first =
        comma_list(keyed_rows::RowIdentity::of(table).columns, [&](AttrNumber number) {
            return quote_identifier(get_attname(key.table, number, false));
        });
    table_close(table, NoLock);
    for (const KeySql::Column &column : key.columns)
        rows.add({ObjectIdGetDatum(key.table), text_field(key.predicate), text_field(oldest_first),
                  ObjectIdGetDatum(column.type), text_field(column.value),
                  text_field(column.equal)});
    return 0;
}

SQL_FUNCTION(advisory_ingest_run_as_owner) {
    PG_RETURN_INT64(run_as_owner(required_oid(fcinfo, 0, "target"),
                                 required_string(fcinfo, 1, "statement"),
                                 required_string(fcinfo, 2, "path")));
}

SQL_FUNCTION(advisory_ingest_note_progress) {
    const Oid index = required_oid(fcinfo, 0, "index");
    const Oid table = table_of_index(index);
    require_owner(table);
    PreventCommandIfReadOnly("remove_duplicates()");
    LockRelationOid(table, AccessShareLock);
    const char *name = get_rel_name(index);
    const auto guard = name != nullptr ? guard_on(table, name) : std::nullopt;
    if (guard && PG_ARGISNULL(1))
        guard->begin_clean_up();
    else if (guard)
        guard->note_keys_left(PG_GETARG_INT64(1));
    PG_RETURN_VOID();
}

SQL_FUNCTION(advisory_ingest_may_commit) {
    PG_RETURN_BOOL(may_commit());
}
