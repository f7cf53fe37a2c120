// Inserting rows, or updating those with their keys, so that the greatest version wins.
//
// A call goes through its keys in order, as in keyed_call.h, and inserts the absent ones. A row
// that it finds is kept if it is no older than the object; that takes no lock and no wait, and
// counts as coming before any open writer of the row. Otherwise the row is locked. If another
// transaction has updated, moved or deleted it by then, the key is looked up again, where an UPDATE
// would fail on a move. So the version that was compared is the one that is replaced.
//
// The locked rows are updated after the last key. By then the call has all that it needs of other
// calls, so the statements can take the rows in any order. The objects that follow an update of
// their key wait for the next round, and their row stays locked meanwhile.
#pragma once

#include "keys/arguments.h"
#include "server/result.h"

namespace advisory_ingest::keyed_rows {

// Adds (outcome, row) for each object, in input order. index may be invalid. newer names the column
// with the version; if it is null, every object counts as newer.
void upsert_rows(Oid table, Oid index, const Argument &rows, const char *newer,
                 const ResultRows &results);

} // namespace advisory_ingest::keyed_rows
