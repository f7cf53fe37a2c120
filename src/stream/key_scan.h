// Reading the keys of the rows that a stream's target holds.
#pragma once

#include "server/function_ref.h"
#include "stream/stream.h"

namespace advisory_ingest {

// The table and its descendants, locked in that mode. Raises if one is a foreign table.
Vector<Oid> lock_tables_to_scan(Oid root, LOCKMODE mode);
// Of those, without reading any.
bool may_have_rows(std::span<const Oid> tables);

// Whether the keys come with the digests of their payloads.
bool scan_has_digests(const Stream &stream);

// Calls consume(key, digest) for each row that is committed by now or is our own, whatever row
// security would hide. The key lasts until it returns.
void scan_keys(const Stream &stream, std::span<const Oid> tables,
               FunctionRef<void(Key, int64)> consume);

} // namespace advisory_ingest
