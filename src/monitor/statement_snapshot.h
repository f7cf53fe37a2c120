// Sleeping in a query without holding back the removal of dead rows.
//
// While any snapshot is open, the row versions that it might see cannot be pruned. Ten seconds of
// that make a hot row's chain of versions tens of thousands long, so a profiler that kept its
// statement's snapshot would slow down the very load that it watches.
//
// A statement that has not yet used its snapshot might, at READ COMMITTED, as well have been given
// it later. That is known only where the call is the first thing that the plan does, and the plan
// has no scan that could have kept a pointer to the snapshot. There it is given up, and a new one
// is put in its place afterwards.
#pragma once

#include "server/function_ref.h"

namespace advisory_ingest {

// For a function that returns a table. Runs body without the snapshot if that is safe, and with it
// otherwise.
void without_statement_snapshot(FunctionCallInfo fcinfo, FunctionRef<void()> body);

} // namespace advisory_ingest
