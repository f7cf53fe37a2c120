// Finding the row with a key, or inserting it. keyed_call.h has the protocol.
#pragma once

#include "keys/arguments.h"
#include "server/result.h"

namespace advisory_ingest::keyed_rows {

// target is a table or one of its indexes.
NullableDatum get_or_create_id(Oid target, const Argument &key);

// Adds (created, row) for each object, in input order. index may be invalid.
void get_or_create(Oid table, Oid index, const Argument &rows, const ResultRows &results);

} // namespace advisory_ingest::keyed_rows
