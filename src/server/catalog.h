// Rows of the system catalogs.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// The row of an object that the caller has locked. Needs ReleaseSysCache.
inline HeapTuple catalog_row(SysCacheIdentifier cache, Oid object) {
    HeapTuple row = SearchSysCache1(cache, ObjectIdGetDatum(object));
    if (row == nullptr)
        elog(ERROR, "cache lookup failed for object %u", object);
    return row;
}

} // namespace advisory_ingest
