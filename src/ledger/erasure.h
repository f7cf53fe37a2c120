// Taking a stream's forgotten keys out of its log.
//
// A tombstone goes together with all earlier rows of its keys. Each of those is replaced by a row
// with the same time and marks, which has only the keys that no later row overrides. That is one
// transaction, so every key has the same state before and after. A probe that overlaps the commit
// meets a row that is gone, and looks again.
//
// The tombstone alone stays while some snapshot is older than it, since it is how a SERIALIZABLE
// claim learns of a forget that it cannot see.
#pragma once

#include "ledger/storage.h"

namespace advisory_ingest {

// Passes over a log that the caller does not own. Needs SPI, and commits as it goes if it can.
void erase_forgotten_keys(Oid log);

} // namespace advisory_ingest
