// Finding an index in the catalogs, without locking it, and the rows that it cannot cover.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Raises unless the relation is an index.
Oid table_of_index(Oid index);
// InvalidOid if the table has no index of that name.
Oid find_index(Oid table, const char *name);

// The index if it is valid, or else the copy that REINDEX CONCURRENTLY has put in its place, which
// it can do at any moment. InvalidOid if there is neither.
Oid valid_copy_of(Oid table, Oid index, Snapshot catalogs = nullptr);

// Partitions do not count. A TimescaleDB hypertable does, even before its first chunk.
bool has_inheritance_children(Oid table);

} // namespace advisory_ingest
