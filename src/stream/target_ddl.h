// Streams follow what DDL does to their targets.
#pragma once

#include "catalog/ddl_results.h"

namespace advisory_ingest::stream {

// Names in the command are read under the user's search_path.
void before_command(Node *command);
void after_command(Node *command);
void after_drops(std::span<const DroppedObject> dropped);

} // namespace advisory_ingest::stream
