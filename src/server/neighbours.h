// All that is known by name of other extensions: those which keep a table's rows elsewhere.
//
// TimescaleDB and Citus leave an empty heap and empty indexes in such a table's place, and change
// the plans of its queries. So a query is right for every table, and the server's catalogs do not
// tell for which tables a look into the heap is not.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Or one of its chunks.
bool is_hypertable(Oid table);
// Raises while TimescaleDB leaves queries alone, so that they would use the empty heap.
void require_active_timescaledb(Oid hypertable);

bool has_citus();
// Distributed, a reference table, or a local one that Citus has taken over.
bool is_citus_table(Oid table);
bool is_citus_shard(Oid table);
// Citus converts a table with ordinary DDL. All that tells this from a user's is that it runs
// within another statement.
bool may_come_from_citus(const void *command);

// For a feature, such as "a guard", that reads or writes the table's heap or indexes itself.
void require_own_rows(Oid table, const char *feature);

// Raises on a Citus worker, which has ledgers and locks of its own, and in a connection over which
// Citus runs a part of another's statement.
void require_coordinator();
[[noreturn]] void raise_call_in_shard();

} // namespace advisory_ingest
