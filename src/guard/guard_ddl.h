// Keeping guards sound through other people's DDL.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest::guard {

// For the event triggers. They pass over whatever has no guard, or is not the caller's to change:
// the command itself will refuse that.
void before_command(Node *command);
void after_command(Node *command);

} // namespace advisory_ingest::guard
