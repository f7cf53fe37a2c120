// The SQL-callable functions of get-or-create.
#include "keyed_rows/get_or_create.h"

using namespace advisory_ingest;
using namespace advisory_ingest::keyed_rows;

SQL_FUNCTION(advisory_ingest_get_or_create_id) {
    const NullableDatum id =
        get_or_create_id(required_oid(fcinfo, 0, "target"), Argument::single(fcinfo, 1, "key"));
    fcinfo->isnull = id.isnull;
    return id.value;
}

SQL_FUNCTION(advisory_ingest_get_or_create) {
    const Oid type = get_fn_expr_argtype(fcinfo->flinfo, 0);
    const Oid table = get_typ_typrelid(type);
    if (!OidIsValid(table))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("type %s is not the row type of a table", format_type_be(type)),
                errhint("Pass NULL::the_table as the first argument."));
    get_or_create(table, PG_ARGISNULL(2) ? InvalidOid : PG_GETARG_OID(2),
                  Argument::single(fcinfo, 1, "rows"), ResultRows(fcinfo));
    return 0;
}
