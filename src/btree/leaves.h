// Reading a B-tree's leaves directly, for the two things that an index scan cannot do.
#pragma once

#include "keys/index_key.h"

namespace advisory_ingest {

// A quick test that there is no entry for a key. Setting up an index scan costs more than its
// descent, and needs a lock on the table. This reads the one leaf on which the key would be.
class BTreePeek {
public:
    // False only if the index had no such entry, live or dead, at some moment during the call.
    // If it had just one that is not marked dead, and sole_row is given, that is set to its row.
    bool may_hold(Relation index, IndexKey key, uint64 hash, ItemPointer sole_row = nullptr);
    // For when the index may have been rebuilt or truncated.
    void forget_last_leaf() { last_index_ = InvalidOid; }

private:
    // The last leaf is tried first for the same key, and after two descents in a row have ended
    // there, as they do with keys that grow with time.
    Oid last_index_ = InvalidOid;
    BlockNumber last_leaf_ = InvalidBlockNumber;
    uint64 last_hash_ = 0;
    bool keys_are_close_ = false;
};

// Reads all keys in steps that any connection can take up. Appends the hashes of those after the
// given entry, or from the first if it is null, until there are about as many as wanted. Returns
// the entry to go on from, or null at the end.
//
// A row that is stored before the first step and keeps its key is not missed. An update may put
// its new entry on a page that has been read, but the active snapshot keeps the old one in place.
IndexTuple hash_next_keys(Relation index, IndexTuple after, const KeyRules &rules, uint64 seed,
                          size_t wanted, Vector<uint64> &hashes);

} // namespace advisory_ingest
