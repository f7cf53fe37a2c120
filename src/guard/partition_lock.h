// Keeping a guard's writers apart from a transaction that adds a partition with rows, which they
// could not see.
//
// A writer holds RowExclusiveLock on the guarded table, and the other ShareRowExclusiveLock. But a
// writer straight into a partition has locked that first, and would deadlock with TRUNCATE or
// REINDEX of the table if it waited for them. So where the table is busy, it makes do with an
// advisory lock that only those who add partitions shut out.
#pragma once

#include "locking/locks.h"

namespace advisory_ingest::guard {

inline void keep_out_new_partitions(Oid table, Relation partition) {
    if (ConditionalLockRelationOid(table, RowExclusiveLock))
        return;
    // The executor needs this for the row. It may wait for the table, and must do that first.
    RelationGetPartitionQual(partition);
    if (locks::try_acquire({LockKind::guard_partitions, table}, RowExclusiveLock) ==
        LOCKACQUIRE_NOT_AVAIL)
        LockRelationOid(table, RowExclusiveLock);
}

// Shuts out the writers who use the advisory lock. It comes before the table's lock, for which one
// of them may yet have to wait.
inline void stop_passing_writers(Oid table) {
    locks::acquire({LockKind::guard_partitions, table}, ShareLock);
}

inline void keep_out_writers(Oid table) {
    stop_passing_writers(table);
    LockRelationOid(table, ShareRowExclusiveLock);
}

} // namespace advisory_ingest::guard
