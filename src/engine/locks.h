// The extension's advisory locks: their names, their order, and how many a transaction may hold.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// The tag's last field, which pg_locks shows as objsubid. SQL's own advisory locks use 1 and 2, and
// other extensions the next few. The comments give the meaning of object and slot.
enum class LockKind : uint16 {
    ledger_bucket = 24001,  // the log; a range of hashes
    ledger_rebuild = 24002, // the log; 0
    waiting = 24003,        // the log or guarded table on whose behalf the holder waits; 0
    guard_key = 24004,      // the guard; a key's hash
    counter_shard = 24005,  // the counter's log; a shard number
    user_key = 24006,       // a namespace's hash; a key's hash
    user_namespace = 24007, // a namespace's hash; 0
    permit = 24008,         // 0, in database 0; the permit's number
};

// No setting may influence a lock's name: all connections must arrive at the same one.
struct LockId {
    LockKind kind;
    uint32 object;
    uint32 slot = 0;
    Oid database = MyDatabaseId;

    auto operator<=>(const LockId &) const = default;
    LOCKTAG tag() const;
};

// All locks belong to the current resource owner, and so end with the transaction or savepoint at
// the latest. One that is released early must be released under the same owner.
namespace locks {

// Both return how the lock manager found the lock; try_acquire can say LOCKACQUIRE_NOT_AVAIL.
LockAcquireResult acquire(const LockId &lock, LOCKMODE mode = ExclusiveLock);
LockAcquireResult try_acquire(const LockId &lock, LOCKMODE mode = ExclusiveLock);
void release(const LockId &lock, LOCKMODE mode = ExclusiveLock);

// Sorts the locks into the one order in which everybody takes them, and drops repeats.
std::span<LockId> in_order(std::span<LockId> locks);

// How many more locks a step may take; at least 1.
//
// The lock table is one pool for the server. Counting its free slots would be slow and out of date
// at once, so each transaction keeps within half of its own share, max_locks_per_transaction, and
// leaves the other half for its tables.
int headroom();
// Counts against that half the locks that stay until the transaction or savepoint ends.
void count_kept(int count);

} // namespace locks

} // namespace advisory_ingest
