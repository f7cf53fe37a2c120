// The SQL-callable functions of get-or-create and upserts.
#include "catalog/indexes.h"
#include "keyed_rows/get_or_create.h"
#include "keyed_rows/upsert.h"

using namespace advisory_ingest;
using namespace advisory_ingest::keyed_rows;

namespace {

Oid table_of_template(FunctionCallInfo fcinfo) {
    const Oid type = get_fn_expr_argtype(fcinfo->flinfo, 0);
    const Oid table = get_typ_typrelid(type);
    if (!OidIsValid(table))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("type %s is not the row type of a table", format_type_be(type)),
                errhint("Pass NULL::the_table as the first argument."));
    return table;
}

// InvalidOid for a null.
Oid index_argument(FunctionCallInfo fcinfo, int number, Oid table) {
    const Oid index = PG_ARGISNULL(number) ? InvalidOid : PG_GETARG_OID(number);
    if (OidIsValid(index) && table_of_index(index) != table)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not an index for table \"%s\"", get_rel_name(index),
                       get_rel_name(table)));
    return index;
}

} // namespace

SQL_FUNCTION(advisory_ingest_get_or_create_id) {
    const NullableDatum id =
        get_or_create_id(required_oid(fcinfo, 0, "target"), Argument::single(fcinfo, 1, "key"));
    fcinfo->isnull = id.isnull;
    return id.value;
}

SQL_FUNCTION(advisory_ingest_get_or_create) {
    const Oid table = table_of_template(fcinfo);
    get_or_create(table, index_argument(fcinfo, 2, table), Argument::single(fcinfo, 1, "rows"),
                  ResultRows(fcinfo));
    return 0;
}

SQL_FUNCTION(advisory_ingest_upsert_rows) {
    const Oid table = table_of_template(fcinfo);
    upsert_rows(table, index_argument(fcinfo, 3, table), Argument::single(fcinfo, 1, "rows"),
                PG_ARGISNULL(2) ? nullptr : required_string(fcinfo, 2, "newer"),
                ResultRows(fcinfo));
    return 0;
}
