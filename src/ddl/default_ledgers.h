// The default stream and counter come and go with the extension, but are not its members.
//
// A dump leaves out whatever users change in a member: its settings, columns, indexes and policies.
// So these are dumped like any other stream and counter. Two commands must then clear them away: a
// restore's CREATE TABLE, which finds the unused ones that CREATE EXTENSION has just made, and DROP
// EXTENSION, which spares their rows unless it says CASCADE.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Before the command.
void drop_defaults_before(Node *command);

} // namespace advisory_ingest
