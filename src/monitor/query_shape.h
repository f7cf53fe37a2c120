// Recognising a query again when only its constants differ.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// The text with ? for each constant or parameter, one ? for a list of them, and single spaces.
//
// The server's query ids are computed only where a setting or a preloaded module asks for them,
// and its scanner raises an error on a text that pg_stat_activity has cut short.
const char *query_shape(std::string_view query);

} // namespace advisory_ingest
