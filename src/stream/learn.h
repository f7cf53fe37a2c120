// Giving a stream the keys of rows that did not come through it.
#pragma once

#include "stream/stream.h"

namespace advisory_ingest {

// For a new stream.
void learn_target_keys(const Stream &stream);

// For a table that has just become a partition or child of the target. Writers go on meanwhile.
void learn_attached_keys(const Stream &stream, Oid table);
// Without reading any.
bool may_have_rows(Oid table);

} // namespace advisory_ingest
