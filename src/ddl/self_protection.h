// Keeping the extension's own functions and triggers as they are meant to be. All of these come
// after the command.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// A role that creates streams needs CREATE on the schema advisory_ingest. With that alone it could
// overload a function there, and have its own code run by whoever calls that name.
void refuse_overloads(Node *command);

// The server asks only for the right to create triggers, on a table of pages and on a linked table.
// Definitions are for their owners.
void refuse_forged_definition(Node *command);

// Makes ENABLE TRIGGER mean ENABLE ALWAYS TRIGGER. pg_restore --disable-triggers ends with it,
// which would leave the extension's triggers switched off for replicas.
void keep_triggers_firing(Node *command);

} // namespace advisory_ingest
