// Setting and dropping guards, and keeping them sound through other people's DDL.
#pragma once

#include "guard/definition.h"

namespace advisory_ingest::guard {

// Raises unless the relation is an index.
Oid table_of_index(Oid index);

void set_guard(Oid index, OnDuplicate on_duplicate, bool nulls_distinct);
void drop_guard(Oid index, bool if_exists);
// Fills the key map for all partitions of a guard, and returns how many cannot be mapped.
size_t map_guard(Oid index);

// For the event triggers. They pass over whatever has no guard, or is not the caller's to change:
// the command itself will refuse that.
void before_command(Node *command);
void after_command(Node *command);

} // namespace advisory_ingest::guard
