#include "locking/locks.h"

#include "server/memory.h"

namespace advisory_ingest {

std::optional<LockId> LockId::of_tag(const LOCKTAG &tag) {
    if (tag.locktag_type != LOCKTAG_ADVISORY)
        return std::nullopt;
    return LockId{LockKind{tag.locktag_field4}, tag.locktag_field2, tag.locktag_field3,
                  tag.locktag_field1};
}

namespace locks {

namespace {

// The running total of kept locks, noted once for each subtransaction that added to it.
struct Kept {
    SubTransactionId subtransaction;
    int total;
    Kept *earlier;
};

Kept *kept = nullptr; // lives in TopTransactionContext

int kept_total() {
    return kept != nullptr ? kept->total : 0;
}

void watch_transactions() {
    static bool watching = false;
    if (std::exchange(watching, true))
        return;
    RegisterXactCallback(
        [](XactEvent event, void *) {
            if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE)
                kept = nullptr;
        },
        nullptr);
    RegisterSubXactCallback(
        [](SubXactEvent event, SubTransactionId ending, SubTransactionId, void *) {
            // A subtransaction's children have greater ids.
            while (event == SUBXACT_EVENT_ABORT_SUB && kept != nullptr &&
                   kept->subtransaction >= ending)
                pfree(std::exchange(kept, kept->earlier));
        },
        nullptr);
}

} // namespace

LockAcquireResult acquire(const LockId &lock, LOCKMODE mode) {
    const LOCKTAG tag = lock.tag();
    return LockAcquire(&tag, mode, false, false);
}

LockAcquireResult try_acquire(const LockId &lock, LOCKMODE mode) {
    const LOCKTAG tag = lock.tag();
    return LockAcquire(&tag, mode, false, true);
}

void release(const LockId &lock, LOCKMODE mode) {
    const LOCKTAG tag = lock.tag();
    LockRelease(&tag, mode, false);
}

bool is_held(const LockId &lock, LOCKMODE mode) {
    return compat::lock_held_by_me(lock.tag(), mode);
}

int spare() {
    return max_locks_per_xact / 2 - kept_total();
}

int headroom() {
    return std::clamp(spare(), 1, max_locks_per_xact / 2);
}

void count_kept(int count) {
    watch_transactions();
    const SubTransactionId current = GetCurrentSubTransactionId();
    if (kept == nullptr || kept->subtransaction < current)
        kept = in_context(TopTransactionContext,
                          [&] { return create<Kept>(current, kept_total(), kept); });
    kept->total += count;
}

} // namespace locks

} // namespace advisory_ingest
