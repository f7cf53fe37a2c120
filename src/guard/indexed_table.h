// Reading the keys of an index from its table, for a caller who could do so with a query.
#pragma once

#include "guard/index_key.h"

namespace advisory_ingest::guard {

class IndexedTable {
public:
    // Raises unless it is a B-tree index whose keys the caller may read in every row. The locks are
    // those of a query.
    explicit IndexedTable(Oid index);
    void close() const;

    Relation index() const { return index_; }
    // The key's columns, in the types that their operator classes take.
    TupleDesc key_description() const;
    uint64 bytes() const;

    // Calls visit(IndexKey) for each row of the statement's snapshot that has a key. What it
    // allocates is freed after each row.
    template <typename Visit>
    void for_each_key(Visit visit) const {
        MemoryContext leaf_memory = create_scratch_context();
        for (Relation leaf : leaves_)
            in_scratch(leaf_memory, [&] { scan(leaf, visit); });
        MemoryContextDelete(leaf_memory);
    }

private:
    template <typename Visit>
    void scan(Relation leaf, Visit visit) const {
        const KeyMaker maker(KeyExpressions::as_stored(index_, table_, leaf), nulls_distinct_);
        MemoryContext row_memory = create_scratch_context();
        TupleTableSlot *row = table_slot_create(leaf, nullptr);
        TableScanDesc rows = table_beginscan(leaf, GetActiveSnapshot(), 0, nullptr);
        while (table_scan_getnextslot(rows, ForwardScanDirection, row)) {
            CHECK_FOR_INTERRUPTS();
            in_scratch(row_memory, [&] {
                if (const IndexKey key = maker.key_of(row); !key.empty())
                    visit(key);
            });
        }
        ExecDropSingleTupleTableSlot(row);
        table_endscan(rows);
    }

    Relation table_;
    Relation index_;
    bool nulls_distinct_;
    Vector<Relation> leaves_; // the table itself, or its partitions that hold rows
};

} // namespace advisory_ingest::guard
