// Tables whose rows lie where their own indexes have no entries.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Partitions do not count. A TimescaleDB hypertable does, even before its first chunk.
bool has_inheritance_children(Oid table);
bool is_hypertable(Oid table);

} // namespace advisory_ingest
