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

class LockTable {
public:
    LockTable();

    int slots_in_use() const;
    int permits_in_use() const;
    Vector<LockWait> waits() const;

private:
    using Entries = std::span<const LockInstanceData>;

    Entries entries_of(int pid) const;
    Vector<int> blockers_of(const LockInstanceData &request) const;
    void explain(LockWait &wait) const;
    void explain_transaction_wait(LockWait &wait) const;

    std::span<LockInstanceData> by_tag_;
    std::span<LockInstanceData> by_pid_;
};

} // namespace advisory_ingest
