// A quick test for the usual case: a B-tree has no entry for a key.
#pragma once

#include "engine/index_key.h"

namespace advisory_ingest {

// Setting up an index scan costs more than its descent, and needs a lock on the table. So this
// reads the one leaf on which the key would be, and leaves the rest to a scan.
//
// False only if the index had no such entry, live or dead, at some moment during the call.
bool btree_may_hold(Relation index, IndexKey key);

} // namespace advisory_ingest
