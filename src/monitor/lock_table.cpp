#include "monitor/lock_table.h"

#include "locking/label.h"

namespace advisory_ingest {

namespace {

using Entries = std::span<const LockInstanceData>;

// A tag has no padding, and any order that brings equal tags together will do.
auto tag_of(const LockInstanceData &entry) {
    return std::bit_cast<std::array<uint64, 2>>(entry.locktag);
}

bool is_waiting(const LockInstanceData &entry) {
    return entry.waitLockMode != NoLock;
}

bool holds_conflicting(const LockInstanceData &entry, LOCKMODE wanted) {
    for (LOCKMODE mode = AccessShareLock; mode <= AccessExclusiveLock; mode++)
        if ((entry.holdMask & LOCKBIT_ON(mode)) != 0 && DoLockModesConflict(mode, wanted))
            return true;
    return false;
}

// A wait's start is 0 for a moment after it began.
bool queues_ahead(const LockInstanceData &entry, const LockInstanceData &request) {
    return is_waiting(entry) && DoLockModesConflict(entry.waitLockMode, request.waitLockMode) &&
           entry.waitStart != 0 && (request.waitStart == 0 || entry.waitStart <= request.waitStart);
}

// The relation that a lock is on or within, if this database's catalog knows it.
Oid relation_of(const LOCKTAG &tag) {
    const bool names_relation =
        tag.locktag_type == LOCKTAG_RELATION || tag.locktag_type == LOCKTAG_RELATION_EXTEND ||
        tag.locktag_type == LOCKTAG_PAGE || tag.locktag_type == LOCKTAG_TUPLE;
    const bool is_ours = tag.locktag_field1 == MyDatabaseId || tag.locktag_field1 == InvalidOid;
    return names_relation && is_ours ? tag.locktag_field2 : InvalidOid;
}

std::optional<LockId> local_advisory_lock(const LockInstanceData &entry) {
    const std::optional<LockId> lock = LockId::of_tag(entry.locktag);
    return lock && lock->database == MyDatabaseId ? lock : std::nullopt;
}

// Those that a backend has opened to change or lock rows, with their indexes.
Vector<Oid> written_relations(Entries entries) {
    constexpr LOCKMASK writing = LOCKBIT_ON(RowShareLock) | LOCKBIT_ON(RowExclusiveLock);
    Vector<Oid> relations;
    for (const LockInstanceData &entry : entries)
        if ((entry.holdMask & writing) != 0 && OidIsValid(relation_of(entry.locktag)))
            relations.push_back(relation_of(entry.locktag));
    return relations;
}

// Where a row may be that a backend waits for with no tuple lock. It has then met the row in a
// unique index, which it still has open, of a table that the blocker has written too.
Vector<Oid> likeliest_tables(Entries waiter, Entries blocker) {
    const Vector<Oid> of_waiter = written_relations(waiter);
    const Vector<Oid> of_blocker = written_relations(blocker);
    const auto with_open_index =
        mapped(of_waiter, [](Oid id) { return IndexGetRelation(id, true); });

    Vector<Oid> best;
    int best_score = 0;
    for (const Oid table : of_waiter) {
        if (get_rel_relkind(table) != RELKIND_RELATION)
            continue;
        const int score =
            (contains(of_blocker, table) ? 2 : 0) + (contains(with_open_index, table) ? 1 : 0);
        if (score > best_score)
            best.clear();
        best_score = std::max(best_score, score);
        if (score == best_score && !contains(best, table))
            best.push_back(table);
    }
    return best;
}

const char *label_of(Entries entries) {
    NameData name{};
    for (const LockInstanceData &entry : entries)
        if (const auto lock = local_advisory_lock(entry); lock && lock->kind == LockKind::label)
            Label::read_piece(*lock, name);
    return pstrdup(NameStr(name));
}

// Ordered by tag.
Entries read_lock_table() {
    const LockData *data = GetLockStatusData();
    const std::span entries(data->locks, data->nelements);
    std::ranges::sort(entries, {}, tag_of);
    return entries;
}

Entries entries_of(Entries by_pid, int pid) {
    return std::ranges::equal_range(by_pid, pid, {}, &LockInstanceData::pid);
}

Vector<int> blockers_of(const LockInstanceData &request, Entries by_tag) {
    Vector<int> holders;
    Vector<int> ahead;
    for (const auto &entry : std::ranges::equal_range(by_tag, tag_of(request), {}, tag_of)) {
        if (entry.leaderPid == request.leaderPid || contains(holders, entry.leaderPid))
            continue;
        if (holds_conflicting(entry, request.waitLockMode))
            holders.push_back(entry.leaderPid);
        else if (queues_ahead(entry, request))
            ahead.push_back(entry.leaderPid);
    }
    return holders.empty() ? ahead : holders;
}

// The lock on a transaction does not say why it is wanted, but the waiter's other locks do.
void explain_transaction_wait(LockWait &wait, Entries by_pid) {
    const Entries entries = entries_of(by_pid, wait.request->pid);
    for (const LockInstanceData &entry : entries) {
        const std::optional<LockId> lock = local_advisory_lock(entry);
        if (lock && lock->kind == LockKind::waiting) {
            wait.kind = lock->kind;
            wait.relations = {lock->object};
            return;
        }
        if (entry.locktag.locktag_type == LOCKTAG_TUPLE && OidIsValid(relation_of(entry.locktag)))
            wait.relations = {relation_of(entry.locktag)};
    }
    if (wait.relations.empty())
        wait.relations = likeliest_tables(
            entries, wait.blockers.empty() ? Entries() : entries_of(by_pid, wait.blockers[0]));
}

void explain(LockWait &wait, Entries by_pid) {
    const LOCKTAG &tag = wait.request->locktag;
    if (tag.locktag_type == LOCKTAG_TRANSACTION || tag.locktag_type == LOCKTAG_SPECULATIVE_TOKEN) {
        explain_transaction_wait(wait, by_pid);
    } else if (const auto lock = local_advisory_lock(*wait.request)) {
        wait.kind = lock->kind;
        if (lock->kind == LockKind::user_key || lock->kind == LockKind::user_namespace)
            wait.label = label_of(entries_of(by_pid, wait.request->pid));
        else if (lock->kind >= LockKind::ledger_bucket && lock->kind <= LockKind::counter_shard)
            wait.relations = {lock->object};
    } else if (OidIsValid(relation_of(tag))) {
        wait.relations = {relation_of(tag)};
    }
}

} // namespace

LockTableUsage lock_table_usage() {
    LockTableUsage usage;
    const LockInstanceData *counted = nullptr;
    for (const LockInstanceData &entry : read_lock_table()) {
        if (!entry.fastpath && (counted == nullptr || tag_of(*counted) != tag_of(entry))) {
            counted = &entry;
            usage.slots++;
        }
        const std::optional<LockId> lock = LockId::of_tag(entry.locktag);
        if (lock && lock->kind == LockKind::permit && entry.holdMask != 0)
            usage.permits++;
    }
    return usage;
}

Vector<LockWait> lock_waits() {
    const Entries by_tag = read_lock_table();
    const std::span<LockInstanceData> by_pid = copy_of(by_tag);
    std::ranges::sort(by_pid, {}, &LockInstanceData::pid);
    Vector<LockWait> waits;
    for (const LockInstanceData &entry : by_pid) {
        if (!is_waiting(entry))
            continue;
        CHECK_FOR_INTERRUPTS();
        waits.push_back({&entry, blockers_of(entry, by_tag), std::nullopt, {}, nullptr});
        explain(waits.back(), by_pid);
    }
    return waits;
}

} // namespace advisory_ingest
