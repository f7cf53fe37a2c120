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
    const auto leave = [](void *argument) {
        auto *shared = static_cast<Shared *>(argument);
        if (--shared->users > 0)
            return;
        *std::ranges::find(all, shared) = all.back();
        all.pop_back();
        MemoryContextDelete(shared->context);
    };
    auto *on_reset = create<MemoryContextCallback>(leave, nullptr, nullptr);

    const auto *found = std::ranges::find_if(
        all, [&](const Shared *each) { return each->table == table && each->index == index; });
    if (found == all.end()) {
        all.push_back(
            in_context(AllocSetContextCreate(CacheMemoryContext, "advisory_ingest partitions",
                                             ALLOCSET_SMALL_SIZES),
                       [&] { return create<Shared>(table, index); }));
        found = &all.back();
    }
    (*found)->users++;
    on_reset->arg = *found;
    MemoryContextRegisterResetCallback(CurrentMemoryContext, on_reset);
    return *found;
}

KeyedTable::KeyedTable(Dependencies &dependencies, Oid table, Oid index, const char *name,
                       Oid locked_partition)
    : subject_{"guard", pstrdup(name), table}, shared_(share(table, index)) {
    dependencies.add(table);
    dependencies.add(index);
    partitions().refresh();
    // A partition's index has the same operator classes and collations.
    Relation relation = index_open(
        OidIsValid(locked_partition) ? partition(locked_partition).index : index, AccessShareLock);
    if (relation->rd_rel->relam != BTREE_AM_OID)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("index \"%s\" is not a B-tree", name));
    if (relation->rd_index->indisunique)
        subject_.noun = "index";
    keys_ = {create<KeyRules>(relation), string_hash(name, NAMEDATALEN)};
    index_close(relation, AccessShareLock);
    if (partitions().is_guarded())
        keys_.use_map(dependencies);
}

Partition KeyedTable::partition(Oid table) const {
    partitions().refresh();
    const Partition *found = partitions().find(table);
    if (found == nullptr)
        elog(ERROR, "relation %u is not a partition of the guarded table", table);
    return *found;
}

void KeyedTable::require_usable_in_snapshot() const {
    for (const TransactionId builder : partitions().builders())
        require_visible_writer(subject_, builder);
}

KeyedTable::Cursor::Cursor(const KeyedTable &owner, const KeySearch &search)
    : owner_(owner), search_(search), hash_(owner.hash(search.key)) {
    start();
}

void KeyedTable::Cursor::start() {
    CHECK_FOR_INTERRUPTS();
    candidates_ = OidIsValid(owner_.keys_.map)
                      ? owner_.shared_->map.candidates(owner_.keys_, hash_)
                      : PartitionMap::Candidates::all_of(owner_.partitions());
    next_ = 0;
    is_cut_short_ = must_wait_ = false;
}

// The relation can have gone or changed before it was locked.
bool KeyedTable::Cursor::try_lock(Oid relation) {
    if (relation == search_.locked_index)
        return true;
    must_wait_ = !ConditionalLockRelationOid(relation, AccessShareLock);
    is_cut_short_ = must_wait_ || owner_.partitions().refresh() != candidates_.generation;
    if (is_cut_short_ && !must_wait_)
        UnlockRelationOid(relation, AccessShareLock);
    return !is_cut_short_;
}

bool KeyedTable::Cursor::next_index() {
    const size_t without_peek =
        search_.is_likely_present && candidates_.partitions.size() == 1 ? 1 : candidates_.likely;
    while (leave_partition(), next_ < candidates_.partitions.size()) {
        if (!try_lock(candidates_.partitions[next_++].index))
            return false;
        index_ = index_open(partition().index, NoLock);
        if (next_ <= without_peek || owner_.shared_->peek.may_hold(index_, search_.key, hash_))
            return true;
    }
    return false;
}

bool KeyedTable::Cursor::next() {
    while (scan_ == nullptr || !index_getnext_slot(scan_, ForwardScanDirection, row)) {
        if (!next_index() || !try_lock(partition().table))
            return false;
        table = table_open(partition().table, NoLock);
        row = table_slot_create(table, nullptr);
        const std::span<ScanKeyData> keys = owner_.rules().scan_keys(search_.key);
        const int width = static_cast<int>(keys.size());
        not_vacuumable_ = {};
        InitNonVacuumableSnapshot(not_vacuumable_, GlobalVisTestFor(table));
        scan_ = compat::begin_index_scan(table, index_, &not_vacuumable_, width);
        index_rescan(scan_, keys.data(), width, nullptr, 0);
    }
    return true;
}

void KeyedTable::Cursor::leave_partition() {
    if (scan_ != nullptr) {
        index_endscan(std::exchange(scan_, nullptr));
        ExecDropSingleTupleTableSlot(row);
        table_close(table, AccessShareLock);
    }
    if (index_ != nullptr)
        index_close(std::exchange(index_, nullptr),
                    partition().index == search_.locked_index ? NoLock : AccessShareLock);
}

bool KeyedTable::Cursor::start_again() {
    leave_partition();
    if (must_wait_) {
        if (search_.lock != nullptr)
            locks::release(*search_.lock);
        for (const Oid relation : {partition().table, partition().index}) {
            LockRelationOid(relation, AccessShareLock);
            awaited_.push_back(relation);
        }
        if (search_.lock != nullptr)
            locks::acquire(*search_.lock);
    }
    if (is_cut_short_) {
        start();
        return true;
    }
    for (const Oid relation : awaited_)
        UnlockRelationOid(relation, AccessShareLock);
    return false;
}

bool KeyedTable::has_no_entry(IndexKey key) const {
    const KeySearch search{key};
    Cursor cursor(*this, search);
    const bool may_have_entry = cursor.next_index() || cursor.is_cut_short();
    cursor.leave_partition();
    return !may_have_entry;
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
    const Oid index = partitions().index();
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
    pg_unreachable();
}

} // namespace advisory_ingest
