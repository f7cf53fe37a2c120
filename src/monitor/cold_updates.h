// Finding out why a table's updates are not HOT.
//
// The statistics count such updates but do not say which columns they changed. The table does, for
// a while: until it is pruned, an old row version points to its successor, and the two can be
// compared just as the update itself compared them.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

struct ColdUpdate {
    bool left_page;              // the new version is on another page
    Vector<int> changed_columns; // the numbers of those that rule out HOT
};

// Committed updates that were not HOT, from at most a few hundred pages spread over the table.
Vector<ColdUpdate> sample_cold_updates(Relation table);

} // namespace advisory_ingest
