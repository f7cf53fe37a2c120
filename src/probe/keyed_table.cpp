#include "probe/keyed_table.h"

#include "server/catalog.h"

namespace advisory_ingest {

namespace {

// Of a dead row version.
TransactionId deleter_of(HeapTupleHeader version) {
    return (version->t_infomask & HEAP_XMAX_INVALID) != 0 ||
                   HEAP_XMAX_IS_LOCKED_ONLY(version->t_infomask)
               ? InvalidTransactionId
               : HeapTupleHeaderGetUpdateXid(version);
}

bool committed_after(Snapshot snapshot, TransactionId writer) {
    return TransactionIdIsValid(writer) && XidInMVCCSnapshot(writer, snapshot) &&
           TransactionIdDidCommit(writer);
}

struct RelationLock {
    Oid relation;
    LOCKMODE mode;
};

// A row version that this transaction has written (-1) or deleted (+1).
struct OwnChange {
    CommandId command;
    int undone;
};

// Undoes the changes from the last to the first. An update undoes its write before its deletion.
bool were_more_before(std::span<OwnChange> changes) {
    std::ranges::sort(changes, [](const OwnChange &left, const OwnChange &right) {
        return std::pair(right.command, left.undone) < std::pair(left.command, right.undone);
    });
    int surplus = 0;
    return std::ranges::any_of(
        changes, [&](const OwnChange &change) { return (surplus += change.undone) > 0; });
}

} // namespace

// A stale KeyedTable lives to the end of the transaction, so its successor finds this in place.
KeyedTable::Shared *KeyedTable::share(Oid table, Oid index) {
    static Vector<Shared *> all;
    if (all.data() == nullptr) {
        in_context(CacheMemoryContext, [] { all.reserve(8); });
        CacheRegisterRelcacheCallback(
            [](Datum, Oid relation) {
                for (Shared *each : all) {
                    each->partitions.note_change(relation);
                    each->peek.forget_last_leaf();
                }
            },
            0);
    }
    for (Shared *each : all)
        if (each->table == table && each->index == index)
            return each;
    // Whatever uses a dropped index is stale.
    for (size_t i = all.size(); i-- > 0;)
        if (!SearchSysCacheExists1(RELOID, ObjectIdGetDatum(all[i]->index))) {
            MemoryContextSetParent(all[i]->context, TopTransactionContext);
            all[i] = all.back();
            all.pop_back();
        }
    all.push_back(in_context(AllocSetContextCreate(CacheMemoryContext, "advisory_ingest partitions",
                                                   ALLOCSET_SMALL_SIZES),
                             [&] { return create<Shared>(table, index); }));
    return all.back();
}

KeyedTable::KeyedTable(Dependencies &dependencies, Oid table, Oid index, Oid locked_partition)
    : shared_(share(table, index)) {
    dependencies.add(table);
    dependencies.add(index);
    const char *name = pstrdup(NameStr(partitions().index_name));
    // A partition's index has the same operator classes and collations.
    Relation relation = index_open(
        OidIsValid(locked_partition) ? partition(locked_partition).index : index, AccessShareLock);
    if (relation->rd_rel->relam != BTREE_AM_OID)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("index \"%s\" is not a B-tree", name));
    subject_ = {relation->rd_index->indisunique ? "index" : "guard", name, table};
    keys_ = {create<KeyRules>(relation), string_hash(name, NAMEDATALEN)};
    index_close(relation, AccessShareLock);
    if (const PartitionList &list = partitions(); list.guard && !list.parents.empty())
        keys_.use_map(dependencies);
}

Partition KeyedTable::partition(Oid table) const {
    const Partition *found = partitions().find(table);
    if (found == nullptr)
        elog(ERROR, "relation %u is not a partition of the guarded table", table);
    return *found;
}

void KeyedTable::require_usable_in_snapshot() const {
    for (const TransactionId builder : shared_->partitions.last().builders)
        require_visible_writer(subject_, builder);
}

// The relation can have gone or changed before it was locked.
bool KeyedTable::try_lock(Oid relation, LOCKMODE mode, uint64 list_number) const {
    if (!ConditionalLockRelationOid(relation, mode))
        return false;
    if (partitions().number == list_number)
        return true;
    UnlockRelationOid(relation, mode);
    return false;
}

// Visits the indexes that may have an entry for the key, and waits for nothing. Returns the
// partition at which it was blocked, if it was.
const Partition *KeyedTable::for_each_index(const KeySearch &search, VisitIndex visit) const {
    CHECK_FOR_INTERRUPTS();
    const uint64 key_hash = hash(search.key);
    const auto [candidates, likely, list_number] = shared_->map.candidates(keys_, key_hash);
    // Under an MVCC snapshot, a peek that finds one entry spares the scan.
    const bool wants_row = search.shown_by != nullptr;
    const size_t without_peek = wants_row                                            ? 0
                                : search.is_likely_present && candidates.size() == 1 ? 1
                                                                                     : likely;
    for (size_t i = 0; i < candidates.size(); i++) {
        const Partition &partition = candidates[i];
        const bool is_locked = partition.index == search.locked_index;
        if (!is_locked && !try_lock(partition.index, AccessShareLock, list_number))
            return &partition;
        Relation index = index_open(partition.index, NoLock);
        ItemPointerData sole_row{};
        const Step step =
            i < without_peek || shared_->peek.may_hold(index, search.key, key_hash,
                                                       wants_row ? &sole_row : nullptr)
                ? visit(partition, index, list_number, sole_row)
                : Step::next;
        index_close(index, is_locked ? NoLock : AccessShareLock);
        if (step != Step::next)
            return step == Step::blocked ? &partition : nullptr;
    }
    return nullptr;
}

// The index gets no predicate locks, so a serializable caller's probes conflict with nobody. A row
// that shown_by shows counts as read.
KeyedTable::Step KeyedTable::scan(const Partition &partition, Relation index,
                                  const KeySearch &search, ItemPointerData sole_row,
                                  Visit visit) const {
    Relation table = table_open(partition.table, NoLock);
    TupleTableSlot *row = table_slot_create(table, nullptr);
    bool goes_on = true;
    // A partition was not yet locked at the peek, so vacuum may have cut off the page since.
    if (ItemPointerIsValid(&sole_row) &&
        (partition.table == this->table() ||
         ItemPointerGetBlockNumber(&sole_row) < RelationGetNumberOfBlocks(table))) {
        // Should vacuum have given the place to another row, that is too new for the snapshot.
        IndexFetchTableData *fetch = table_index_fetch_begin(table);
        bool has_more = false;
        if (table_index_fetch_tuple(fetch, &sole_row, search.shown_by, row, &has_more, nullptr))
            goes_on = visit(partition, table, row);
        table_index_fetch_end(fetch);
    } else {
        SnapshotData not_vacuumable{};
        InitNonVacuumableSnapshot(not_vacuumable, GlobalVisTestFor(table));
        const int width = static_cast<int>(search.key.size());
        IndexScanDesc scan = compat::begin_index_scan(table, index, &not_vacuumable, width);
        index_rescan(scan, rules().scan_keys(search.key).data(), width, nullptr, 0);
        while (goes_on && index_getnext_slot(scan, ForwardScanDirection, row))
            if (ItemPointerData position = row->tts_tid;
                search.shown_by == nullptr ||
                table_tuple_fetch_row_version(table, &position, search.shown_by, row))
                goes_on = visit(partition, table, row);
        index_endscan(scan);
    }
    ExecDropSingleTupleTableSlot(row);
    table_close(table, search.partition_lock);
    return goes_on ? Step::next : Step::stop;
}

void KeyedTable::for_each_version(const KeySearch &search, FunctionRef<void()> start,
                                  Visit visit) const {
    const auto lock_and_scan = [&](const Partition &partition, Relation index, uint64 list_number,
                                   ItemPointerData sole_row) {
        return try_lock(partition.table, search.partition_lock, list_number)
                   ? scan(partition, index, search, sole_row, visit)
                   : Step::blocked;
    };
    Vector<RelationLock> awaited; // locked until the search ends
    for (;;) {
        const uint64 list_number = partitions().number;
        start();
        const Partition *blocked = for_each_index(search, lock_and_scan);
        if (blocked == nullptr)
            break;
        if (partitions().number != list_number)
            continue;
        if (search.lock != nullptr)
            locks::release(*search.lock);
        for (const RelationLock wanted : {RelationLock{blocked->table, search.partition_lock},
                                          RelationLock{blocked->index, AccessShareLock}}) {
            LockRelationOid(wanted.relation, wanted.mode);
            awaited.push_back(wanted);
        }
        if (search.lock != nullptr)
            locks::acquire(*search.lock);
    }
    for (const auto [relation, mode] : awaited)
        UnlockRelationOid(relation, mode);
}

// Returns a transaction on whose outcome the count depends, if there is one.
//
// An update that keeps its key takes no lock. So while we scan, a row's next version can appear on
// a page or in a partition that we have read, and the version that we go on to find be dead. That
// version is always found, since our snapshot keeps it from being pruned. If it died before the
// scan began, then its successor was there for the scan to see. If not, we scan again.
TransactionId KeyedTable::count(const KeySearch &search, Holders &holders) const {
    for (Snapshot before_scan = GetActiveSnapshot();; before_scan = GetLatestSnapshot()) {
        TransactionId inserter = InvalidTransactionId;
        TransactionId changer = InvalidTransactionId;
        bool may_have_missed = false;
        Vector<OwnChange> own_changes;
        const auto start = [&] {
            own_changes.clear();
            holders = {};
            inserter = changer = InvalidTransactionId;
        };
        const auto visit = [&](const Partition &partition, Relation table, TupleTableSlot *row) {
            SnapshotData dirty{};
            InitDirtySnapshot(dirty);
            HeapTupleHeader version = ExecFetchSlotHeapTuple(row, false, nullptr)->t_data;
            if (TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(version)))
                own_changes.push_back({HeapTupleHeaderGetCmin(version), -1});
            if (!table_tuple_satisfies_snapshot(table, row, &dirty)) {
                const TransactionId deleter = deleter_of(version);
                if (TransactionIdIsCurrentTransactionId(deleter))
                    own_changes.push_back({HeapTupleHeaderGetCmax(version), +1});
                else
                    may_have_missed |= committed_after(GetActiveSnapshot(), deleter);
            } else if (TransactionIdIsValid(dirty.xmin)) {
                inserter = dirty.xmin;
            } else if (TransactionIdIsValid(dirty.xmax) && search.changing == ChangingRow::await) {
                changer = dirty.xmax;
            } else {
                holders.count++;
                holders.writer = HeapTupleHeaderGetXmin(version);
                holders.is_any_attached |= !partition.is_detaching;
            }
            return holders.count < search.enough || search.reads_all_versions;
        };
        PushActiveSnapshot(before_scan);
        for_each_version(search, start, visit);
        PopActiveSnapshot();
        holders.were_more = were_more_before(own_changes);

        if (holders.count >= search.enough)
            return InvalidTransactionId;
        // An inserter comes last: its row may be a duplicate whose check is waiting for ours.
        if (TransactionIdIsValid(changer))
            return changer;
        if (!may_have_missed)
            return inserter;
    }
}

Holders KeyedTable::lock_and_count(const KeySearch &search) const {
    Holders holders;
    on_behalf_of(subject_, [&] {
        lock_and_probe(subject_, {search.lock, 1}, [&] { return count(search, holders); });
    });
    return holders;
}

// The lock orders this probe after any writer who has missed the row and is yet to store its own.
bool KeyedTable::is_duplicate(IndexKey key, ChangingRow changing) const {
    const LockId lock = lock_for(key);
    const Holders holders = lock_and_count(
        {.key = key, .is_likely_present = true, .lock = &lock, .enough = 2, .changing = changing});
    locks::release(lock);
    return holders.count > 1;
}

// Word for word a unique index's error, which is how ORMs recognise it. It waits for no lock.
void KeyedTable::raise_duplicate(IndexKey key, const char *why_not_skipped) const {
    std::array<Datum, INDEX_MAX_KEYS> values{};
    std::array<bool, INDEX_MAX_KEYS> nulls{};
    std::ranges::transform(key, values.begin(), &NullableDatum::value);
    std::ranges::transform(key, nulls.begin(), &NullableDatum::isnull);
    const Oid index = partitions().index;
    // Null also if the caller may not read the key.
    const char *shown =
        ConditionalLockRelationOid(index, AccessShareLock)
            ? BuildIndexValueDescription(index_open(index, NoLock), values.data(), nulls.data())
            : nullptr;
    ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
            errmsg("duplicate key value violates unique constraint \"%s\"", subject_.name),
            shown != nullptr ? errdetail("Key %s already exists.", shown) : 0,
            why_not_skipped != nullptr ? errhint("The row was not skipped: %s.", why_not_skipped)
                                       : 0,
            err_generic_string(PG_DIAG_SCHEMA_NAME, get_namespace_name(get_rel_namespace(table()))),
            err_generic_string(PG_DIAG_TABLE_NAME, get_rel_name(table())),
            err_generic_string(PG_DIAG_CONSTRAINT_NAME, subject_.name));
}

} // namespace advisory_ingest
