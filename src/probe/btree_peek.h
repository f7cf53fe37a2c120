// A quick test for the usual case: a B-tree has no entry for a key.
#pragma once

#include "keys/index_key.h"

namespace advisory_ingest {

// Setting up an index scan costs more than its descent, and needs a lock on the table. So this
// reads the one leaf on which the key would be, and leaves the rest to a scan.
class BTreePeek {
public:
    // False only if the index had no such entry, live or dead, at some moment during the call.
    bool may_hold(Relation index, IndexKey key, uint64 hash);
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

} // namespace advisory_ingest
