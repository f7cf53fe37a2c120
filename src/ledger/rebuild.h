// Filling the ledger's index from the key log, and checking it against the log.
#pragma once

#include "hash_index/hash_index.h"
#include "ledger/key_log.h"
#include "ledger/storage.h"

namespace advisory_ingest {

// Appends an entry for each key of the reader's current row.
void collect_entries(LogReader &reader, ItemPointerData row, const KeyShape &shape, uint64 seed,
                     Vector<Entry> &entries);

// Returns once the index is complete, by this connection's work or by another's.
void complete_index(const LedgerStorage &storage, Relation log, HashIndex &index);

// How many committed keys have no entry in a complete index.
uint64 count_missing_entries(const LedgerStorage &storage, Relation log, const HashIndex &index);

} // namespace advisory_ingest
