// Giving a stream the keys of rows that did not come through it.
//
// While writers go on, all keys must be read under one snapshot: between two, an update can move a
// row from the part that is still to be read into the part that has been. No snapshot outlasts a
// commit. So learn_keys() reads the unknown keys into a temporary file in one transaction, and logs
// them from there in many short ones. A stream has the setting "learning" until all are committed.
#pragma once

#include "stream/stream.h"

namespace advisory_ingest {

// For a new stream, whose target's writers are kept out.
void learn_target_keys(const Stream &stream);

// For a table that has just become the target or a part of it. Runs as the stream's owner.
void learn_keys_of(Oid table, const LedgerDefinition &definition);

// The procedure. Needs SPI, and commits as it goes if it can.
void learn_keys(LedgerName name);

// A key that the procedure has read would come back if it were forgotten before it is logged. So
// this waits until all are, and keeps the procedure from reading any until the transaction ends.
void lock_out_learning(const Stream &stream);

} // namespace advisory_ingest
