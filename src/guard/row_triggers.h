// How a guard binds each row: the claim protocol of locking/claim.h, spread over three calls.
//
// 1. Before the row, claim_key() locks its key, probes, and waits for any writer in doubt. It keeps
//    the lock if the key is absent. If not, a 'skip' guard drops an inserted row here. No error is
//    raised yet: ON CONFLICT may turn the row into an update, or the statement free the key.
// 2. The server evaluates an AFTER trigger's WHEN clause as soon as the row has its index entries.
//    There needs_recheck() enters the row in the partition map and releases the lock. It spares the
//    row step 3 if the key cannot have changed since step 1, and either was absent under that lock
//    or is the one that the row had.
// 3. At the end of the statement, recheck_key() locks and probes again, and raises if two rows
//    hold the key.
//
// Step 3 alone would be sound: of two writers that store and then probe, one sees the other. Steps
// 1 and 2 keep them from waiting for each other, and take the place of 3 for nearly all rows.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest::guard {

// Returns false if the row is to be skipped.
bool claim_key(const TriggerData &event, FmgrInfo &call);
bool needs_recheck(Oid partition, std::string_view guard);
void recheck_key(const TriggerData &event, FmgrInfo &call);

} // namespace advisory_ingest::guard
