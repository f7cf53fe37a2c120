// Forgetting the keys that a ledger first saw in a span of time.
//
// A row of the log has one time for all of its keys, so the row is deleted whole. That takes no
// space, and holds up no writer: until the commit, they are told that the keys are known. Only a
// key that has other rows too gets a tombstone, or one of those would take over.
#pragma once

#include "ledger/ledger.h"

namespace advisory_ingest {

// From since up to, but not including, until; learned keys stay. Returns how many were known. The
// caller has locked the ledger's name, which keeps its rows from being replaced: see erasure.h.
uint64 forget_between(const LedgerDefinition &definition, const LedgerStorage &storage,
                      TimestampTz since, TimestampTz until);

} // namespace advisory_ingest
