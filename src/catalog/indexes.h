// Finding an index in the catalogs, without locking it.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

bool is_index(Oid relation);
// Raises unless the relation is an index.
Oid table_of_index(Oid index);
// InvalidOid if the table has no index of that name.
Oid find_index(Oid table, const char *name);

// The index if it is valid, or else the copy that REINDEX CONCURRENTLY has put in its place, which
// it can do at any moment. InvalidOid if there is neither.
Oid valid_copy_of(Oid table, Oid index, Snapshot catalogs = nullptr);

} // namespace advisory_ingest
