// Setting, mapping and dropping guards. The SQL functions for that are in guard_setup.cpp.
#pragma once

#include "catalog/guard_definition.h"

namespace advisory_ingest::guard {

// Leaves each trigger as enabled or disabled as it was.
void rename_index_of(GuardDefinition guard, const char *name);

[[noreturn]] void raise_inheritance(const char *guard);

} // namespace advisory_ingest::guard
