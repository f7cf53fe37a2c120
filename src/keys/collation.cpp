#include "keys/collation.h"

#include "server/catalog.h"

namespace advisory_ingest {

std::string_view actual_version(Oid collation) {
    const bool is_default = collation == DEFAULT_COLLATION_OID;
    LOCAL_FCINFO(call, 1);
    InitFunctionCallInfoData(*call, nullptr, 1, InvalidOid, nullptr, nullptr);
    call->args[0] = {ObjectIdGetDatum(is_default ? MyDatabaseId : collation), false};
    const Datum version =
        is_default ? pg_database_collation_actual_version(call) : pg_collation_actual_version(call);
    return call->isnull ? "" : TextDatumGetCString(version);
}

bool is_outdated(Oid collation) {
    const bool is_default = collation == DEFAULT_COLLATION_OID;
    const SysCacheIdentifier cache = is_default ? DATABASEOID : COLLOID;
    HeapTuple row = catalog_row(cache, is_default ? MyDatabaseId : collation);
    bool is_null = false;
    const Datum recorded = SysCacheGetAttr(
        cache, row, is_default ? Anum_pg_database_datcollversion : Anum_pg_collation_collversion,
        &is_null);
    const bool differs = !is_null && actual_version(collation) != TextDatumGetCString(recorded);
    ReleaseSysCache(row);
    return differs;
}

} // namespace advisory_ingest
