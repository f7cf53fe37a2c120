// Telling a restore, which can set no state of ours, from other work.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Every dump turns this off, to say that objects may come before what they use.
inline bool may_be_restoring() {
    return !check_function_bodies;
}

// It also empties the path, as hardly any other script does.
inline bool is_surely_restoring() {
    return may_be_restoring() && namespace_search_path[0] == '\0';
}

} // namespace advisory_ingest
