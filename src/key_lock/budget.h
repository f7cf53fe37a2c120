// The server-wide budget for transactions that keep more locks than their own share allows.
//
// The budget is half of the lock table, cut into permits. A permit is itself an advisory lock, in
// database 0 so that all databases compete for it, and entitles its holder to one transaction's
// share of the table. So the lock manager does the bookkeeping: no shared memory is needed, nobody
// counts free slots and then races for them, and a permit comes back exactly when the locks that it
// paid for go, be it by commit, rollback, savepoint, disconnect or COMMIT PREPARED.
//
// Nobody ever waits for a permit, so permits take no part in deadlocks.
#pragma once

#include "locking/locks.h"
#include "server/memory.h"

namespace advisory_ingest::budget {

// The lock table's nominal number of slots.
int64 table_capacity();
int permit_count();
// How many locks a permit pays for, besides itself.
int locks_per_permit();
// No reservation of more locks than this can succeed.
int64 largest_reservation();

enum class Need {
    // The caller can do with fewer locks. One transaction gets at most two thirds of the budget.
    optional,
    // It cannot: any free permit will do, and then the half share that is meant for tables.
    essential,
};

// Room for some locks. It ends in keep(), cancel() or an error.
class Reservation {
public:
    // Nothing, and no permit taken, if there is no room.
    static std::optional<Reservation> make(int64 count, Need need);

    // That many of the locks stay until the transaction or savepoint ends.
    void keep(int count) const;
    void cancel() const;

private:
    Vector<LockId> permits_;
};

} // namespace advisory_ingest::budget
