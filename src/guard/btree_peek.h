// A quick test for the usual case: a B-tree has no entry for a key.
#pragma once

#include "guard/index_key.h"

namespace advisory_ingest::guard {

// A new key is looked for in every partition, and setting up an index scan costs more than its
// descent. So this reads the one leaf on which the key would be, and leaves the rest to a scan.
class BTreePeek {
public:
    explicit BTreePeek(Relation index);

    // False only if the index had no such entry, live or dead, at some moment during the call.
    bool may_hold(Relation index, IndexKey key);

private:
    bool lies_past_last_leaf(Relation index) const;
    bool leaf_may_hold(Relation index, Buffer leaf);

    BTScanInsert search_;
    // Set while keys lie past the end of the index, as ascending ones do in all older partitions.
    // The next one can then do without a descent.
    BlockNumber last_leaf_ = InvalidBlockNumber;
};

} // namespace advisory_ingest::guard
