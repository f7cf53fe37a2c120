// The SQL functions for key locks.
#include "key_lock/key_locks.h"
#include "server/neighbours.h"
#include "server/result.h"

using namespace advisory_ingest;

namespace {

const char *namespace_argument(FunctionCallInfo fcinfo, int number) {
    // The call's own collation is a blend of the keys' and the namespace's.
    const Node *call = fcinfo->flinfo->fn_expr;
    const Oid collation = number > 0 && call != nullptr && IsA(call, FuncExpr)
                              ? exprCollation(static_cast<const Node *>(
                                    linitial(reinterpret_cast<const FuncExpr *>(call)->args)))
                              : InvalidOid;
    if (OidIsValid(collation) && !get_collation_isdeterministic(collation))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("a value with a nondeterministic collation cannot be a key of a lock"),
                errdetail("One value could have several spellings as text."),
                errhint("Convert it to one spelling, and add COLLATE \"C\"."));
    return required_string(fcinfo, number, "namespace");
}

bool lock(FunctionCallInfo fcinfo, Waiting waiting) {
    require_coordinator();
    const char *name = namespace_argument(fcinfo, 1);
    return lock_keys(name, Argument::batch(fcinfo, 0, "keys"), waiting);
}

Datum as_in_pg_locks(FunctionCallInfo fcinfo, const LockId &lock) {
    return single_row(fcinfo,
                      {ObjectIdGetDatum(lock.database), ObjectIdGetDatum(lock.object),
                       ObjectIdGetDatum(lock.slot), Int16GetDatum(static_cast<int16>(lock.kind))});
}

} // namespace

SQL_FUNCTION(list_lock_kinds) {
    const ResultRows rows(fcinfo);
#define AS_ROW(name, number) rows.add({text_field(#name), Int16GetDatum(number)});
    FOR_EACH_LOCK_KIND(AS_ROW)
#undef AS_ROW
    PG_RETURN_VOID();
}

SQL_FUNCTION(advisory_ingest_lock_keys) {
    lock(fcinfo, Waiting::allowed);
    PG_RETURN_VOID();
}

SQL_FUNCTION(advisory_ingest_try_lock_keys) {
    PG_RETURN_BOOL(lock(fcinfo, Waiting::never));
}

SQL_FUNCTION(advisory_ingest_key_lock_id) {
    const char *name = namespace_argument(fcinfo, 1);
    return as_in_pg_locks(fcinfo, lock_of_key(name, Argument::single(fcinfo, 0, "key")));
}

SQL_FUNCTION(advisory_ingest_namespace_lock_id) {
    return as_in_pg_locks(fcinfo, lock_of_namespace(namespace_argument(fcinfo, 0)));
}
