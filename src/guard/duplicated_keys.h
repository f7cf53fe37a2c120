// The keys of an index that several rows hold, from one pass over the table.
//
// Sorting all keys would find them, but few are usually worth sorting. So the keys are put aside as
// they come, while their hashes go through a Bloom filter. A hash that it may have seen is noted in
// a second filter. After the pass, only the keys that the second filter may know are counted, in a
// hash table while that has room, and sorted.
//
// Hashes never decide what is equal. A filter that is too small for the table, or a type with no
// hash, sends more keys to the sort and changes no answer. All parts share maintenance_work_mem,
// and the keys put aside and the sort go on in temporary files.
#pragma once

#include "guard/indexed_table.h"

namespace advisory_ingest::guard {

struct Duplicate {
    IndexKey key;
    int64 copies;
};

class DuplicatedKeys {
public:
    // Reads the table.
    explicit DuplicatedKeys(const IndexedTable &table);
    void close() const;

    // In ascending order. The key lasts until the next call.
    std::optional<Duplicate> next();

private:
    void sort_later(const Duplicate &part) const;
    Duplicate next_sorted() const;

    KeyRules rules_;
    TupleDesc description_; // of what is sorted
    TupleTableSlot *unsorted_;
    TupleTableSlot *sorted_;
    Tuplesortstate *sort_;
    MemoryContext scratch_ = create_scratch_context();
    MemoryContext group_memory_ = create_scratch_context();
    std::span<NullableDatum> sorted_key_;
    Duplicate upcoming_{}; // its key is empty after the last
};

} // namespace advisory_ingest::guard
