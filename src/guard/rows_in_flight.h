// What a guard knows about a row between its BEFORE trigger and the moment it is stored.
//
// A statement has at most one such row for each guard, but triggers can nest statements. A row may
// never be stored, because of ON CONFLICT or another trigger. It is then dropped, and its lock
// released, at the statement's next row or at its end.
#pragma once

#include "engine/locks.h"
#include "guard/index_key.h"

namespace advisory_ingest::guard {

struct RowInFlight {
    // The context in which the executor keeps the statement's state. All partitions share it.
    MemoryContext statement;
    Oid guarded_table;
    const char *guard;
    Oid leaf;
    const KeyMaker *keys; // for rows of that leaf

    ItemPointerData replaces{}; // for an update, the old version
    std::optional<LockId> lock = std::nullopt;
    bool needs_verdict = true;
    ResourceOwner owner = CurrentResourceOwner;
};

namespace rows_in_flight {

// Call before the statement's first row.
void watch(MemoryContext statement);

// Takes over the row's lock.
void add(const RowInFlight &row);

// Both release the row's lock.
std::optional<RowInFlight> take_previous(const RowInFlight &next);
std::optional<RowInFlight> take_stored(Oid leaf, const char *guard);

} // namespace rows_in_flight

} // namespace advisory_ingest::guard
