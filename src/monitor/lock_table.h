// One snapshot of the server's lock table, and who waits for whom in it.
//
// pg_locks joined to pg_blocking_pids() would read the table once more for each waiter, by when a
// busy row has changed hands several times.
#pragma once

#include "locking/locks.h"
#include "server/memory.h"

namespace advisory_ingest {

struct LockWait {
    const LockInstanceData *request;
    // Those who hold the lock in a conflicting mode, or else those ahead in its queue. A prepared
    // transaction is 0.
    Vector<int> blockers;
    // Set if the wait is for one of the extension's locks, or on behalf of one of its objects.
    std::optional<LockKind> kind;
    // The relation that it is about; several if the locks do not tell which. Only those of this
    // database.
    Vector<Oid> relations;
    const char *label;
};

Vector<LockWait> lock_waits();

struct LockTableUsage {
    int slots = 0;
    int permits = 0;
};
LockTableUsage lock_table_usage();

} // namespace advisory_ingest
