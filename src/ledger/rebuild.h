// Filling the ledger's index from the key log, and checking it against the log.
#pragma once

#include "ledger/key_log.h"
#include "ledger/ledger_index.h"

namespace advisory_ingest {

// Appends an entry for each key of the reader's current row.
void collect_entries(const LedgerIndex &index, LogReader &reader, ItemPointerData row,
                     Vector<Entry> &entries);

// The entries are in order. The caller holds the upkeep lock until it has published the run.
Run write_run(const RunStore &runs, std::span<const Entry> entries, const RowBounds &bounds);

// Returns once the index is complete, by this connection's work or by another's. After a recovery
// only the tail has to be read.
void complete_index(LedgerIndex &index);

// Calls use(LedgerIndex &) with the complete index of a storage that is locked.
template <typename Use>
void with_index(const LedgerStorage &storage, Use use) {
    Relation log = table_open(storage.log, NoLock);
    LedgerIndex index(log, storage);
    complete_index(index);
    use(index);
    index.close();
    table_close(log, NoLock);
}

// Gives a complete index the entries of a row that this transaction has just logged.
void index_new_row(LedgerIndex &index, ItemPointerData row);

// How many committed keys have no entry in a complete index.
uint64 count_missing_entries(LedgerIndex &index);

} // namespace advisory_ingest
