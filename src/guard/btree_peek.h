// A quick test for the usual case: a B-tree has no entry for a key.
#pragma once

#include "guard/index_key.h"

namespace advisory_ingest::guard {

// Setting up an index scan costs more than its descent. So this reads the one leaf on which the key
// would be, and leaves the rest to a scan.
class BTreePeek {
public:
    explicit BTreePeek(Relation index);

    // False only if the index had no such entry, live or dead, at some moment during the call.
    bool may_hold(Relation index, IndexKey key);
    void forget_last_leaf() { keys_are_close_ = false; }

private:
    Buffer last_leaf_if_right(Relation index) const;
    bool leaf_may_hold(Relation index, Page page) const;

    BTScanInsert search_;
    BlockNumber last_leaf_ = InvalidBlockNumber;
    // Two descents in a row have ended there, as with keys that grow with time. The next key may
    // then do without one.
    bool keys_are_close_ = false;
};

} // namespace advisory_ingest::guard
