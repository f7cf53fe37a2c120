// Creating and dropping inlets, and keeping their columns those of the target.
#pragma once

#include "catalog/inlet_definition.h"

namespace advisory_ingest {

// The name is read under the user's search_path.
Oid create_inlet(RangeVar *name, const LedgerDefinition &stream, bool is_raw);

// A statement locks its inlet before the target, so whoever is about to lock the target in order to
// change the inlets must lock those first.
void lock_inlets(const LedgerDefinition &stream);

void rename_in_inlets(const LedgerDefinition &stream, const char *old_name, const char *new_name);
void match_inlets_to_target(const LedgerDefinition &stream);
void drop_inlets(const LedgerDefinition &stream);

} // namespace advisory_ingest
