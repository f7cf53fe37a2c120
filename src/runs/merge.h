// Merging runs of about equal size, so that there are few.
#pragma once

#include "runs/run_store.h"

namespace advisory_ingest {

// From this many runs on, merges can no longer be put off.
inline constexpr size_t many_runs = Directory::max_runs - 8;

bool has_merge_to_do(const Directory &directory);
// Writes about that many pages of a merge. The caller holds the upkeep lock.
void merge_step(RunStore &store, uint32 pages);

} // namespace advisory_ingest
