// A counter's table of shards or of holds, read and written through its heap and its primary key.
//
// SQL cannot say "lock this very version or nothing", look past the transaction's snapshot, or read
// without predicate locks. While the table has a trigger, such as pg_repack's, the writes
// themselves are statements, so that it fires.
#pragma once

#include "counter/counter.h"

namespace advisory_ingest {

struct RowVersion {
    ItemPointerData address;
    TransactionId writer;
    TransactionId locker; // invalid if there is none, or several
};

class DirectTable {
public:
    const Counter &counter() const { return counter_; }

    // Locks that version, or nothing if it is no longer the latest. Above READ COMMITTED, one that
    // is newer than the snapshot is never locked: we would see both our update and an old version.
    bool lock_version(const RowVersion &row, LockWaitPolicy wait);
    // Does not try a row that another transaction held at the last look: a failed lock costs more.
    bool lock_if_free(const RowVersion &row);
    // Waits for the row. Above READ COMMITTED, raises instead of returning false.
    bool lock_unless_changed(const RowVersion &row);
    // The caller has locked it.
    void remove(const RowVersion &row);

    [[noreturn]] void raise_serialization_failure() const;

protected:
    // Conditions on the first two columns of the primary key.
    struct Filter {
        std::array<ScanKeyData, 2> keys;
        int count = 0;
        ScanDirection direction = ForwardScanDirection;

        Filter &product(const Counter &counter, StrategyNumber strategy, Datum value);
        Filter &second(StrategyNumber strategy, RegProcedure function, Datum value);
    };

    // The table has been locked in that mode. The snapshot is that of the last look.
    DirectTable(const Counter &counter, const CounterTable &table, LOCKMODE mode,
                const Snapshot &latest);
    void close();

    Filter rows_of(Datum product) const {
        return Filter().product(counter_, BTEqualStrategyNumber, product);
    }

    // These go on while visit() returns true. It finds the row in the slot, and may lock it.
    void scan(Filter filter, Snapshot snapshot, FunctionRef<bool()> visit);
    void scan_versions(const Filter &filter, FunctionRef<bool()> visit);
    void scan_latest(const Filter &filter, FunctionRef<bool()> visit);
    // Calls visit(whether the last look shows it) for each version that is or may become current.
    void scan_possible(const Filter &filter, FunctionRef<void(bool)> visit);

    // Of the row in the slot, whose fields can be read afterwards.
    RowVersion current_version() const;
    Datum field(AttrNumber column) const { return slot_->tts_values[column - 1]; }

    TM_Result lock(const RowVersion &row, LockWaitPolicy wait, uint8 flags);
    void insert_row(std::span<Datum> values);
    bool needs_executor() const;
    ItemPointerData execute(Statement &write, std::span<const Datum> values) const;
    void add_index_entries(HeapTuple row, bool is_new);

    const Counter &counter_;
    const CounterTable &definition_;
    Relation table_;
    Relation index_;
    TupleTableSlot *slot_;
    const Snapshot &latest_;
};

} // namespace advisory_ingest
