// The claim protocol: how a key comes to be written exactly once without a unique index.
//
// Two transactions may both look for a key, both miss it and both write it. An advisory lock closes
// that gap, and nothing else: once the row is written, the uncommitted row is the claim, as it is
// in a unique index. So a writer
//
//   1. takes the locks that cover its keys, in ascending order;
//   2. probes, seeing uncommitted rows too. Each key is absent, present, or in doubt because its
//      writer is still running;
//   3. if any is in doubt, releases the locks, waits for that transaction and starts again;
//   4. otherwise writes the absent keys and releases the locks.
//
// Nobody waits for a transaction while holding these locks, so they take no part in deadlocks, and
// a key in doubt holds up only those who want that key. Locks are named by hashes, but the probe
// compares real keys: a collision can cost a short wait, never a wrong answer.
//
// Holding a lock per key until commit would be simpler. It fills the lock table at some thousands
// of keys and makes each waiter sit through the holder's commit. Treating a busy lock as a
// duplicate loses the event when the holder rolls back. Probing with the transaction's snapshot
// admits duplicates above READ COMMITTED.
#pragma once

#include "locking/locks.h"
#include "server/scopes.h"

namespace advisory_ingest {

// What the keys belong to.
struct Subject {
    const char *noun; // "stream", "counter" or "guard"
    const char *name;
    Oid relation; // tells observers of a wait which one it is
};

// Runs body so that its lock timeouts, cancels and deadlocks name the subject.
template <typename Body>
void on_behalf_of(const Subject &subject, Body body) {
    with_error_context(
        [&] { errcontext("claiming keys in %s \"%s\"", subject.noun, subject.name); }, body);
}

// Waits for the writer of a key in doubt. The caller holds none of the protocol's locks.
void wait_for_writer(const Subject &subject, TransactionId writer);

inline void release_claim_locks(std::span<const LockId> held) {
    for (const LockId &lock : held)
        locks::release(lock);
}

// Steps 1 to 3; returns with the locks held. They are in order, and no more than locks::headroom().
// probe() returns the writer of a key in doubt, or InvalidTransactionId if there is none.
template <typename Probe>
void lock_and_probe(const Subject &subject, std::span<const LockId> wanted, Probe probe) {
    for (;;) {
        for (const LockId &lock : wanted)
            locks::acquire(lock);
        const TransactionId writer = probe();
        if (!TransactionIdIsValid(writer))
            return;
        release_claim_locks(wanted);
        wait_for_writer(subject, writer);
    }
}

// Whether the transaction keeps one snapshot, in which that writer had not committed.
inline bool is_after_snapshot(TransactionId writer) {
    return IsolationUsesXactSnapshot() && !TransactionIdIsCurrentTransactionId(writer) &&
           XidInMVCCSnapshot(writer, GetTransactionSnapshot());
}

// Above READ COMMITTED, a present key whose writer committed after the transaction's snapshot can
// be reported neither as new nor as known: raises a serialization failure, as ON CONFLICT does.
void require_visible_writer(const Subject &subject, TransactionId writer);

} // namespace advisory_ingest
