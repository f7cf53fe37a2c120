// The versions of collations, which change with the library that provides them.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// As the library reports it now; empty if there is none.
std::string_view actual_version(Oid collation);

// Whether the catalogs have another version, so that B-trees built under it may be out of order.
bool is_outdated(Oid collation);

} // namespace advisory_ingest
