// Keeping short the history of a key that is written over and over.
#pragma once

#include "ledger/probe.h"

namespace advisory_ingest {

// For a writer who has just superseded that appearance of the key. Now and then it deletes those of
// the key's rows in which every key has a later row, since each probe would have to read them all.
void shorten_history(LedgerIndex &index, Key key, const Appearance &superseded);

} // namespace advisory_ingest
