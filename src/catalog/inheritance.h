// Tables that take their columns from another table or from a type.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// These take no locks, and count partitions too.

// The tables that a change of the relation's columns reaches. It can be a composite type's.
Vector<Oid> tables_with_columns_of(Oid relation);
Vector<Oid> ancestors_of(Oid table);
// The table, then those of which it is a partition, from the nearest upward.
Vector<Oid> table_and_ancestors(Oid table);

} // namespace advisory_ingest
