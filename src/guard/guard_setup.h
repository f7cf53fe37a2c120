// Setting and dropping guards.
#pragma once

#include "catalog/guard_definition.h"

namespace advisory_ingest::guard {

void set_guard(Oid index, bool skips, bool nulls_distinct);
void drop_guard(Oid index, bool if_exists);
// Fills the partition map for a guard, and returns how many partitions cannot be mapped.
size_t map_guard(Oid index);
// Nothing if the guard is broken or locked. Keeps no lock, and waits for none.
std::optional<size_t> count_unmapped(Oid index);

// Leaves each trigger as enabled or disabled as it was.
void rename_index_of(GuardDefinition guard, const char *name);

[[noreturn]] void raise_inheritance(const char *guard);

} // namespace advisory_ingest::guard
