// What a guard knows about a row between its BEFORE trigger and the moment it is stored.
//
// A statement has at most one such row for each guard, but triggers can nest statements. A row may
// never be stored, because of ON CONFLICT or another trigger. It is then dropped, and its lock
// released, at the statement's next row or at its end.
#pragma once

#include "probe/keyed_table.h"

namespace advisory_ingest::guard {

struct RowInFlight {
    // The context in which the executor keeps the statement's state. All partitions share it.
    const void *statement;
    const KeyedTable *table;
    Oid partition = InvalidOid;
    Oid index = InvalidOid;
    const KeyMaker *keys = nullptr; // for stored rows of that partition

    ItemPointerData replaces{};                   // for an update, the old version
    std::optional<uint64> new_key = std::nullopt; // its hash, if it is new to the partition
    std::optional<LockId> lock = std::nullopt;
    bool needs_recheck = true;
    ResourceOwner owner = CurrentResourceOwner;

    void unlock() const;
};

namespace rows_in_flight {

// Call before the statement's first row.
void watch(MemoryContext statement);

// Takes over the row's lock.
void add(const RowInFlight &row);

// Both leave it to the caller to unlock the row.
std::optional<RowInFlight> take_previous(const RowInFlight &next);
std::optional<RowInFlight> take_stored(Oid partition, std::string_view guard);

} // namespace rows_in_flight

} // namespace advisory_ingest::guard
