// Finding the row with a key, or inserting it.
//
// A hit reads under the caller's snapshot and takes no lock. A miss follows the claim protocol, and
// keeps the key's lock over the insert. So of many callers only one inserts, and the rest draw no
// sequence value. What keeps out other writers is the guard or the unique index, not this lock.
#pragma once

#include "engine/arguments.h"
#include "server/result.h"

namespace advisory_ingest::guard {

// target is a table or one of its indexes.
NullableDatum get_or_create_id(Oid target, const Argument &key);

// Adds (created, row) for each object, in input order. index may be invalid.
void get_or_create(Oid table, Oid index, const Argument &rows, const ResultRows &results);

} // namespace advisory_ingest::guard
