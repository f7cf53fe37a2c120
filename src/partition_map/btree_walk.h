// Reading all keys of a B-tree, in steps that any connection can take up.
#pragma once

#include "keys/index_key.h"

namespace advisory_ingest {

// Appends the hashes of the keys after that of the given entry, or from the first if it is null,
// until there are about as many as wanted. Returns the entry to go on from, or null at the end.
//
// A row that is stored before the first step and keeps its key is not missed. An update may put
// its new entry on a page that has been read, but the active snapshot keeps the old one in place.
IndexTuple hash_next_keys(Relation index, IndexTuple after, const KeyRules &rules, uint64 seed,
                          size_t wanted, Vector<uint64> &hashes);

} // namespace advisory_ingest
