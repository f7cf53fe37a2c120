// Reading a table past the executor, and so past its policies.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// Calls is_last(slot) for each row that the snapshot sees, until it returns true, and tells whether
// it did. What it allocates is freed after each row.
template <typename IsLast>
bool scan_rows(Relation table, Snapshot snapshot, IsLast is_last) {
    MemoryContext scratch = create_scratch_context();
    snapshot = RegisterSnapshot(snapshot);
    TupleTableSlot *row = table_slot_create(table, nullptr);
    TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
    bool has_stopped = false;
    while (!has_stopped && table_scan_getnextslot(scan, ForwardScanDirection, row)) {
        CHECK_FOR_INTERRUPTS();
        in_scratch(scratch, [&] { has_stopped = is_last(row); });
    }
    table_endscan(scan);
    ExecDropSingleTupleTableSlot(row);
    UnregisterSnapshot(snapshot);
    MemoryContextDelete(scratch);
    return has_stopped;
}

// For those that are committed by now, or are our own.
template <typename IsLast>
bool scan_latest_rows(Relation table, IsLast is_last) {
    return scan_rows(table, GetLatestSnapshot(), is_last);
}

} // namespace advisory_ingest
