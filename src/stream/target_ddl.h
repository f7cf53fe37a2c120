// Streams follow what DDL does to their targets.
#pragma once

#include "catalog/dropped_objects.h"

namespace advisory_ingest::stream {

// Names in the command are read under the user's search_path.
void after_command(Node *command);
void after_drops(std::span<const DroppedObject> dropped);

} // namespace advisory_ingest::stream
