// Sealing the tail, merging runs and dropping them, with no process of our own.
//
// Writers do the first two in steps of about a millisecond, in proportion to what they write. One
// step runs at a time, under the upkeep lock, and claims never wait for that lock unless the upkeep
// has fallen far behind. A step counts once its record is in the directory, whatever becomes of the
// writer's transaction, and one that is cut off is done again.
//
// A seal begins a new epoch, and then has three phases:
//
//   survey   reads the old epoch's blocks of the log, for the bounds of their keys and times
//   copy     writes the old epoch's entries as a run, and publishes it
//   purge    removes them from the tail
//
// Entries of running and prepared transactions are sealed like any others.
#pragma once

#include "ledger/key_log.h"
#include "ledger/ledger_index.h"

namespace advisory_ingest {

// A writer's share. It holds none of the claim protocol's locks.
void keep_up_after_writing(LedgerIndex &index, size_t keys, size_t bytes);

// Drops the runs whose rows are all gone. For vacuum; it needs no new page.
void drop_dead_runs(LedgerIndex &index, BufferAccessStrategy ring);

// Of the reader's current row.
RowBounds bounds_of_row(LogReader &row, KeyShape shape);

} // namespace advisory_ingest
