// A relation that stores a guarded table's rows: a partition, or the table itself if it has none.
#pragma once

#include "guard/btree_peek.h"

namespace advisory_ingest::guard {

// Opens nothing until it is probed, which most partitions never are.
class Leaf {
public:
    Leaf(Oid table, Oid index) : table_(table), index_(index) {}

    Oid table() const { return table_; }
    Oid index() const { return index_; }

    // All else needs this lock, and a check under it that the leaf's owner is not stale.
    void lock() const;
    bool try_lock() const;

    // False only if the index had no such entry, live or dead, at some moment during the call.
    bool may_hold(IndexKey key, bool is_stale);
    // Its own numbers for the columns of the table at the top.
    std::span<const AttrNumber> columns_for(TupleDesc top);

private:
    Oid table_;
    Oid index_;
    MemoryContext context_ = CurrentMemoryContext;
    BTreePeek *peek_ = nullptr;
    std::span<AttrNumber> columns_;
};

} // namespace advisory_ingest::guard
