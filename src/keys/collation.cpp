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
    const auto recorded =
        varying_field(cache, SearchSysCacheCopy1(cache, is_default ? MyDatabaseId : collation),
                      is_default ? Anum_pg_database_datcollversion : Anum_pg_collation_collversion);
    return recorded && actual_version(collation) != TextDatumGetCString(*recorded);
}

} // namespace advisory_ingest
