// Locking rows one by one, and then updating them in as few statements as their forms allow.
#pragma once

#include "keyed_rows/keyed_rows.h"
#include "keyed_rows/update_plans.h"

namespace advisory_ingest::keyed_rows {

// For one call. Allocates in the context in which it was made.
class RowUpdates {
public:
    RowUpdates(const KeyedTable &keyed, Relation table) : keyed_(keyed), table_(table) {}

    // Waits for whoever is writing the row. False if that has updated, moved or deleted it.
    bool lock(const Place &place);
    // The row is locked. Updates are numbered from 0 in the order of these calls.
    void add(const KeyedRows::Found &found, const WantedRow &wanted, const Bitmapset *columns);
    // Makes those updates and forgets them. Passes over any whose row is no longer in its place.
    using OnUpdated = FunctionRef<void(size_t number, NullableDatum row, const Place &)>;
    void run(OnUpdated on_updated);

    // Whether the partition has a trigger that can make an UPDATE pass over a row.
    bool can_be_skipped(const Place &place);

    void close();

private:
    // While it is open, no trigger can truncate or rewrite it, and so give a place to another row.
    struct OpenPartition {
        Oid oid;
        Relation relation;
        TupleTableSlot *slot;
        Oid scope;
        const Bitmapset *compared;
    };
    struct Update {
        size_t number;
        UpdateForm form;
        Place place;
        const WantedRow *wanted;
        Vector<Datum> compared;
    };

    OpenPartition open(Oid partition);
    void run_statement(std::span<const Update> updates, OnUpdated on_updated);

    const KeyedTable &keyed_;
    Relation table_;
    MemoryContext context_ = CurrentMemoryContext;
    Vector<OpenPartition> partitions_; // by OID
    Vector<Update> updates_;
};

} // namespace advisory_ingest::keyed_rows
