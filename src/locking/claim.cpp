#include "locking/claim.h"

namespace advisory_ingest {

void wait_for_writer(const Subject &subject, TransactionId writer) {
    // Blocks nobody. It is there for pg_locks, where a wait for a transaction shows no reason.
    const LockId reason{LockKind::waiting, subject.relation};
    locks::acquire(reason, ShareLock);
    XactLockTableWait(writer, nullptr, nullptr, XLTW_None);
    locks::release(reason, ShareLock);
}

void require_visible_writer(const Subject &subject, TransactionId writer) {
    if (is_after_snapshot(writer))
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("could not serialize access due to a concurrent claim in %s \"%s\"",
                       subject.noun, subject.name),
                errhint("Retry the whole transaction."));
}

} // namespace advisory_ingest
