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

} // namespace

LockTable::LockTable() {
    const LockData *data = GetLockStatusData();
    by_tag_ = {data->locks, static_cast<size_t>(data->nelements)};
    by_pid_ = copy_of<LockInstanceData>(by_tag_);
    std::ranges::sort(by_tag_, {}, tag_of);
    std::ranges::sort(by_pid_, {}, &LockInstanceData::pid);
}

int LockTable::slots_in_use() const {
    int slots = 0;
    const LockInstanceData *counted = nullptr;
    for (const LockInstanceData &entry : by_tag_)
        if (!entry.fastpath && (counted == nullptr || tag_of(*counted) != tag_of(entry))) {
            counted = &entry;
            slots++;
        }
    return slots;
}

int LockTable::permits_in_use() const {
    return static_cast<int>(std::ranges::count_if(by_tag_, [](const LockInstanceData &entry) {
        const std::optional<LockId> lock = LockId::of_tag(entry.locktag);
        return lock && lock->kind == LockKind::permit && entry.holdMask != 0;
    }));
}

Vector<LockWait> LockTable::waits() const {
    Vector<LockWait> waits;
    for (const LockInstanceData &entry : by_pid_) {
        if (!is_waiting(entry))
            continue;
        CHECK_FOR_INTERRUPTS();
        waits.push_back({&entry, blockers_of(entry), std::nullopt, {}, nullptr});
        explain(waits.back());
    }
    return waits;
}

Entries LockTable::entries_of(int pid) const {
    return std::ranges::equal_range(by_pid_, pid, {}, &LockInstanceData::pid);
}

Vector<int> LockTable::blockers_of(const LockInstanceData &request) const {
    Vector<int> holders;
    Vector<int> ahead;
    for (const auto &entry : std::ranges::equal_range(by_tag_, tag_of(request), {}, tag_of)) {
        if (entry.leaderPid == request.leaderPid || contains(holders, entry.leaderPid))
            continue;
        if (holds_conflicting(entry, request.waitLockMode))
            holders.push_back(entry.leaderPid);
        else if (queues_ahead(entry, request))
            ahead.push_back(entry.leaderPid);
    }
    return holders.empty() ? ahead : holders;
}

void LockTable::explain(LockWait &wait) const {
    const LOCKTAG &tag = wait.request->locktag;
    if (tag.locktag_type == LOCKTAG_TRANSACTION || tag.locktag_type == LOCKTAG_SPECULATIVE_TOKEN) {
        explain_transaction_wait(wait);
    } else if (const auto lock = local_advisory_lock(*wait.request)) {
        wait.kind = lock->kind;
        if (lock->kind == LockKind::user_key || lock->kind == LockKind::user_namespace)
            wait.label = label_of(entries_of(wait.request->pid));
        else if (lock->kind >= LockKind::ledger_bucket && lock->kind <= LockKind::counter_shard)
            wait.relations = {lock->object};
    } else if (OidIsValid(relation_of(tag))) {
        wait.relations = {relation_of(tag)};
    }
}

// The lock on a transaction does not say why it is wanted, but the waiter's other locks do.
void LockTable::explain_transaction_wait(LockWait &wait) const {
    const Entries entries = entries_of(wait.request->pid);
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
            entries, wait.blockers.empty() ? Entries() : entries_of(wait.blockers[0]));
}

} // namespace advisory_ingest
