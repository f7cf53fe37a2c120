// Finding the row with a key, or inserting it.
//
// A hit reads under the caller's snapshot and takes no lock. A miss follows the claim protocol, and
// keeps the key's lock over the insert. So of many callers only one inserts, and the rest draw no
// sequence value. What keeps out other writers is the guard or the unique index, not this lock.
//
// The new rows of a call share one INSERT, which is fed a row at a time: when it returns one, that
// key is unlocked, and the keys that follow are looked up until the next absent one is locked. So
// a call holds one key's lock at most, and waits only while it has written none but lower keys. A
// row that is not stored returns nothing and so ends the statement; the next one starts with it.
#pragma once

#include "keys/arguments.h"
#include "server/result.h"

namespace advisory_ingest::keyed_rows {

// target is a table or one of its indexes.
NullableDatum get_or_create_id(Oid target, const Argument &key);

// Adds (created, row) for each object, in input order. index may be invalid.
void get_or_create(Oid table, Oid index, const Argument &rows, const ResultRows &results);

} // namespace advisory_ingest::keyed_rows
