// The extension's advisory locks: their names, their order, and how many a transaction may hold.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// The tag's last field, which pg_locks shows as objsubid. SQL's own advisory locks use 1 and 2, and
// other extensions the next few. The comments give the meaning of object and slot.
#define FOR_EACH_LOCK_KIND(KIND)                                                                   \
    KIND(ledger_bucket, 24001)    /* the log; a range of hashes */                                 \
    KIND(ledger_rebuild, 24002)   /* the log; 0 */                                                 \
    KIND(waiting, 24003)          /* the log or guarded table for which the holder waits; 0 */     \
    KIND(guard_key, 24004)        /* the guarded table; a key's hash */                            \
    KIND(counter_shard, 24005)    /* the counter's log; a shard number */                          \
    KIND(user_key, 24006)         /* the two halves of a hash of namespace and key */              \
    KIND(user_namespace, 24007)   /* the two halves of a namespace's hash */                       \
    KIND(permit, 24008)           /* 0, in database 0; the permit's number */                      \
    KIND(label, 24009)            /* a piece of the name of what the holder waits for: label.h */  \
    KIND(key_map, 24010)          /* the partition map, for a step of its upkeep; 0 */             \
    KIND(guard_partitions, 24020) /* the guarded table; 0 to add a partition, 1 to remove one */   \
    KIND(definition, 24030)       /* the two halves of a hash of a stream's or counter's name */

#define AS_ENUMERATOR(name, number) name = (number),
enum class LockKind : uint16 { FOR_EACH_LOCK_KIND(AS_ENUMERATOR) };
#undef AS_ENUMERATOR

// No setting may influence a lock's name: all connections must arrive at the same one.
struct LockId {
    LockKind kind;
    uint32 object;
    uint32 slot = 0;
    Oid database = MyDatabaseId;

    auto operator<=>(const LockId &) const = default;
    LOCKTAG tag() const {
        LOCKTAG tag;
        SET_LOCKTAG_ADVISORY(tag, database, object, slot, static_cast<uint16>(kind));
        return tag;
    }

    // Object and slot as one number, which sorts as they do.
    static LockId of_number(LockKind kind, uint64 number) {
        return {kind, static_cast<uint32>(number >> 32), static_cast<uint32>(number)};
    }
    uint64 number() const { return uint64{object} << 32 | slot; }

    // Nothing unless the tag is an advisory lock's.
    static std::optional<LockId> of_tag(const LOCKTAG &tag);
};

// All locks belong to the current resource owner, and so end with the transaction or savepoint at
// the latest. One that is released early must be released under the same owner.
namespace locks {

// Both return how the lock manager found the lock; try_acquire can say LOCKACQUIRE_NOT_AVAIL.
LockAcquireResult acquire(const LockId &lock, LOCKMODE mode = ExclusiveLock);
LockAcquireResult try_acquire(const LockId &lock, LOCKMODE mode = ExclusiveLock);
void release(const LockId &lock, LOCKMODE mode = ExclusiveLock);
bool is_held(const LockId &lock, LOCKMODE mode = ExclusiveLock);

// How many more locks a step may take; at least 1.
//
// The lock table is one pool for the server. Counting its free slots would be slow and out of date
// at once, so each transaction keeps within half of its own share, max_locks_per_transaction, and
// leaves the other half for its tables.
int headroom();
// Counts against that half the locks that stay until the transaction or savepoint ends.
// A permit (see budget.h) counts negatively.
void count_kept(int count);
// What is left of that half, and of any permits. Negative if it is overdrawn.
int spare();

} // namespace locks

} // namespace advisory_ingest
