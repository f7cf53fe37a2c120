// Keeping guards sound through other people's DDL.
#pragma once

#include "catalog/ddl_results.h"

namespace advisory_ingest::guard {

// For the event triggers. They pass over whatever has no guard, or is not the caller's to change:
// the command itself will refuse that.
void before_command(Node *command);
void after_command(Node *command);
// Refuses a command that has taken a guarded index with it, such as DROP COLUMN.
void after_drops(std::span<const DroppedObject> dropped);

} // namespace advisory_ingest::guard
