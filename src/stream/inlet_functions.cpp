// The SQL functions that create, list and drop inlets.
#include "keys/arguments.h"
#include "ledger/ledger_setup.h"
#include "server/result.h"
#include "server/statement.h"
#include "stream/inlet_setup.h"

namespace advisory_ingest {

namespace {

RangeVar *name_argument(FunctionCallInfo fcinfo, const char *name) {
    return makeRangeVarFromNameList(
        textToQualifiedNameList(DatumGetTextPP(required_argument(fcinfo, 0, name))));
}

} // namespace

SQL_FUNCTION(inlet_create) {
    RangeVar *name = name_argument(fcinfo, "name");
    const LedgerDefinition stream =
        definition_to_change({"stream", required_string(fcinfo, 1, "stream")});
    PG_RETURN_OID(create_inlet(name, stream, DatumGetBool(required_argument(fcinfo, 2, "raw"))));
}

// The server would refuse the name of a missing one as a regclass, so there is a form for text.
SQL_FUNCTION(inlet_drop) {
    const bool if_exists = is_true(fcinfo, 1);
    Oid inlet = InvalidOid;
    if (!PG_ARGISNULL(0) || !if_exists)
        inlet = get_fn_expr_argtype(fcinfo->flinfo, 0) == TEXTOID
                    ? RangeVarGetRelid(name_argument(fcinfo, "inlet"), NoLock, if_exists)
                    : DatumGetObjectId(required_argument(fcinfo, 0, "inlet"));
    if (if_exists && get_rel_name(inlet) == nullptr)
        ereport(NOTICE, errmsg("inlet does not exist, skipping"));
    else
        execute("DROP FOREIGN TABLE %s", qualified_name(InletDefinition::of(inlet).table));
    PG_RETURN_VOID();
}

SQL_FUNCTION(inlets_of) {
    const ResultRows rows(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    if (const auto stream =
            LedgerDefinition::named({"stream", required_string(fcinfo, 0, "stream")}))
        for (const InletDefinition &inlet : InletDefinition::of_stream(*stream))
            rows.add({ObjectIdGetDatum(inlet.table)});
    PG_RETURN_VOID();
}

} // namespace advisory_ingest
