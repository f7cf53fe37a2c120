// Knowing an index by its name, which outlasts its OID.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest::guard {

bool is_index(Oid relation);
// Whether every row of the index's table, in every partition, has its entry.
bool is_complete(Oid index);

// REINDEX CONCURRENTLY gives an index's name to a copy, and marks the old one invalid, under no
// lock that holds us off. So it can do that between any two of our looks at the catalogs.
struct NamedIndex {
    Oid oid;
    const char *name; // by which it was found

    // For an index that has just lost its name, the name that it had. Takes no lock.
    static NamedIndex of(Oid index);
    // One that has lost its name since is kept up for as long as we hold our lock on its table.
    bool was_complete() const;
};

} // namespace advisory_ingest::guard
