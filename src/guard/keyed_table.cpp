#include "guard/keyed_table.h"

#include "server/catalog.h"
#include "server/list.h"

namespace advisory_ingest::guard {

namespace {

// Whether a dead row version was updated or deleted by someone who had not yet committed when the
// snapshot was taken.
bool died_since(Snapshot snapshot, HeapTupleHeader version) {
    if ((version->t_infomask & HEAP_XMAX_INVALID) != 0 ||
        HEAP_XMAX_IS_LOCKED_ONLY(version->t_infomask))
        return false;
    const TransactionId deleter = HeapTupleHeaderGetUpdateXid(version);
    return !TransactionIdIsCurrentTransactionId(deleter) && XidInMVCCSnapshot(deleter, snapshot) &&
           TransactionIdDidCommit(deleter);
}

bool is_partitioned(Oid table) {
    return get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE;
}

// Opening each of many partitions would slow a connection's first write.
bool is_heap(Oid table) {
    if (class_field(table, &FormData_pg_class::relam) == Oid{HEAP_TABLE_AM_OID})
        return true;
    Relation relation = table_open(table, NoLock);
    const bool is_alias = relation->rd_tableam == GetHeapamTableAmRoutine();
    table_close(relation, NoLock);
    return is_alias;
}

} // namespace

KeyedTable::KeyedTable(Dependencies &dependencies, Oid table, Oid index, const char *name)
    : dependencies_(&dependencies), subject_{"guard", pstrdup(name), table}, index_(index),
      seed_(string_hash(name, NAMEDATALEN)) {
    dependencies.add(table, AccessShareLock);
    dependencies.add(index, AccessShareLock);
    Relation relation = index_open(index, NoLock);
    if (relation->rd_rel->relam != BTREE_AM_OID)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("index \"%s\" is not a B-tree", name));
    if (relation->rd_index->indisunique)
        subject_.noun = "index";
    rules_ = create<KeyRules>(relation);
    index_close(relation, NoLock);

    const std::optional<Definition> guard =
        is_partitioned(table) ? guard_on(table, name) : std::nullopt;
    locks_leaves_late_ = guard.has_value();
    add_leaves(table, index);
    if (guard)
        map_ = create<KeyMap>(dependencies, *guard, KeyMap::Keys{index, rules_, seed_}, leaves());
}

const KeyedTable &KeyedTable::open(Oid table, Oid index, const char *name) {
    return cached<KeyedTable>(index, [&](Dependencies &dependencies) {
        return create<KeyedTable>(dependencies, table, index, name);
    });
}

// A table further up is always locked, or it could gain a partition with rows that we cannot see.
void KeyedTable::depend_on(Oid relation, bool is_leaf) const {
    LockRelationOid(relation, AccessShareLock);
    dependencies_->add(relation, is_leaf && locks_leaves_late_ ? NoLock : AccessShareLock);
}

void KeyedTable::add_leaf(Oid table, Oid index) {
    if (!is_heap(table))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("%s \"%s\" cannot cover table \"%s\", which is not a heap", subject_.noun,
                       subject_.name, get_rel_name(table)));
    leaves_.push_back(create<Leaf>(table, index));
    HeapTuple row = catalog_row(INDEXRELID, index);
    if (reinterpret_cast<Form_pg_index>(GETSTRUCT(row))->indcheckxmin)
        builders_.push_back(HeapTupleHeaderGetXmin(row->t_data));
    ReleaseSysCache(row);
}

void KeyedTable::add_leaves(Oid table, Oid index) {
    if (!is_partitioned(table)) {
        add_leaf(table, index);
        return;
    }

    // A partition that is being detached counts until it is gone: older transactions still use it.
    const auto children_of = [](Oid parent) {
        return find_inheritance_children_extended(parent, false, NoLock, nullptr, nullptr);
    };
    const List *partitions = children_of(table);
    // These locks make REINDEX CONCURRENTLY keep up the indexes that are listed next.
    for (const ListCell &cell : cells(partitions))
        depend_on(lfirst_oid(&cell), !is_partitioned(lfirst_oid(&cell)));

    struct Indexed {
        Oid table;
        Oid index;
    };
    Vector<Indexed> indexed;
    const List *indexes = children_of(index);
    for (const ListCell &cell : cells(indexes))
        indexed.push_back({IndexGetRelation(lfirst_oid(&cell), true), lfirst_oid(&cell)});
    std::ranges::sort(indexed, {}, &Indexed::table);

    for (const ListCell &cell : cells(partitions)) {
        const Oid partition = lfirst_oid(&cell);
        const Indexed *found = std::ranges::lower_bound(indexed, partition, {}, &Indexed::table);
        if (found != indexed.end() && found->table == partition) {
            depend_on(found->index, !is_partitioned(partition));
            add_leaves(partition, found->index);
        } else if (get_rel_relispartition(partition)) {
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("%s \"%s\" cannot cover partition \"%s\", which lacks the index",
                           subject_.noun, subject_.name, get_rel_name(partition)));
        }
    }
}

void KeyedTable::require_usable_in_snapshot() const {
    for (const TransactionId builder : builders_)
        require_visible_writer(subject_, builder);
}

LockId KeyedTable::lock_for(uint64 hash) const {
    return {LockKind::guard_key, table(), static_cast<uint32>(hash)};
}

void KeyedTable::lock_for_writing() const {
    LockRelationOid(table(), RowExclusiveLock);
    if (map_ != nullptr)
        LockRelationOid(map_->relation(), RowExclusiveLock);
}

bool KeyedTable::try_lock_for_writing() const {
    return ConditionalLockRelationOid(table(), RowExclusiveLock) &&
           (map_ == nullptr || ConditionalLockRelationOid(map_->relation(), RowExclusiveLock));
}

KeyMap::Candidates KeyedTable::candidates(IndexKey key) const {
    return map_ != nullptr ? map_->candidates(hash(key)) : KeyMap::Candidates{leaves_, 0};
}

// Tells whether the leaves can be probed, and are all that need to be.
bool KeyedTable::try_lock(std::span<Leaf *const> leaves) const {
    if (!locks_leaves_late_)
        return true;
    // A partition that we do not lock may have had its triggers off.
    AcceptInvalidationMessages();
    return std::ranges::all_of(leaves, &Leaf::try_lock) && !is_stale();
}

KeyedTable::Search KeyedTable::search(IndexKey key, const LockId *held) const {
    // A table that is new has locked all of its leaves, and serves even if it is stale already.
    bool is_new = false;
    for (const KeyedTable *current = this;;) {
        CHECK_FOR_INTERRUPTS();
        const KeyMap::Candidates found = current->candidates(key);
        if (is_new || current->try_lock(found.leaves))
            return {current, key, found};

        if (held != nullptr)
            locks::release(*held);
        if (!current->is_stale())
            std::ranges::for_each(found.leaves, &Leaf::lock);
        else
            current = &cached<KeyedTable>(index_, [&](Dependencies &dependencies) {
                is_new = true;
                // Those who only read do not hold off a rename.
                dependencies.add(index_);
                return create<KeyedTable>(dependencies, table(), index_,
                                          NamedIndex::of(index_).name);
            });
        if (held != nullptr)
            locks::acquire(*held);
    }
}

bool KeyedTable::has_no_entry(IndexKey key) const {
    const std::span<Leaf *const> leaves = candidates(key).leaves;
    return try_lock(leaves) && std::ranges::none_of(leaves, [&](Leaf *leaf) {
               return leaf->may_hold(key, is_stale());
           });
}

KeyedTable::Scan::Scan(const Leaf &leaf, std::span<ScanKeyData> keys)
    : table(table_open(leaf.table(), NoLock)), index(index_open(leaf.index(), NoLock)),
      row(table_slot_create(table, nullptr)) {
    const int width = static_cast<int>(keys.size());
    InitNonVacuumableSnapshot(not_vacuumable, GlobalVisTestFor(table));
    state = compat::begin_index_scan(table, index, &not_vacuumable, width);
    index_rescan(state, keys.data(), width, nullptr, 0);
}

void KeyedTable::Scan::end() const {
    index_endscan(state);
    ExecDropSingleTupleTableSlot(row);
    index_close(index, NoLock);
    table_close(table, NoLock);
}

// Returns a transaction on whose outcome the count depends, if there is one.
//
// An update that keeps its key takes no lock. So while we scan, a row's next version can appear on
// a page or in a partition that we have read, and the version that we go on to find be dead. That
// version is always found, since our snapshot keeps it from being pruned. If it died before the
// scan began, then its successor was there for the scan to see. If not, we scan again.
TransactionId KeyedTable::count(const LockId &lock, IndexKey key, int enough, ChangingRow changing,
                                Census &census) const {
    for (Snapshot before_scan = GetActiveSnapshot();; before_scan = GetLatestSnapshot()) {
        CHECK_FOR_INTERRUPTS();
        census = {};
        TransactionId inserter = InvalidTransactionId;
        TransactionId changer = InvalidTransactionId;
        bool may_have_missed = false;

        PushActiveSnapshot(before_scan);
        search(key, &lock)
            .for_each_version(enough > 1, [&](Leaf &, Relation table, TupleTableSlot *row) {
                SnapshotData dirty{};
                InitDirtySnapshot(dirty);
                HeapTupleHeader version = ExecFetchSlotHeapTuple(row, false, nullptr)->t_data;
                if (!table_tuple_satisfies_snapshot(table, row, &dirty))
                    may_have_missed = may_have_missed || died_since(GetActiveSnapshot(), version);
                else if (TransactionIdIsValid(dirty.xmin))
                    inserter = dirty.xmin;
                else if (TransactionIdIsValid(dirty.xmax) && changing == ChangingRow::await)
                    changer = dirty.xmax;
                else
                    census = {census.holders + 1, HeapTupleHeaderGetXmin(version)};
                return census.holders < enough;
            });
        PopActiveSnapshot();

        if (census.holders == enough)
            return InvalidTransactionId;
        // An inserter comes last: its row may be a duplicate whose verdict is waiting for ours.
        if (TransactionIdIsValid(changer))
            return changer;
        if (!may_have_missed)
            return inserter;
    }
}

Census KeyedTable::lock_and_count(const LockId &lock, IndexKey key, int enough,
                                  ChangingRow changing) const {
    Census census{};
    on_behalf_of(subject_, [&] {
        lock_and_probe(subject_, {&lock, 1},
                       [&] { return count(lock, key, enough, changing, census); });
    });
    return census;
}

// The lock orders this probe after any writer who has missed the row and is yet to store its own.
void KeyedTable::require_unique(IndexKey key, ChangingRow changing) const {
    const LockId lock = lock_for(key);
    const Census census = lock_and_count(lock, key, 2, changing);
    locks::release(lock);
    if (census.holders > 1)
        raise_duplicate(key);
}

// Word for word a unique index's error, which is how ORMs recognise it.
void KeyedTable::raise_duplicate(IndexKey key) const {
    auto [values, nulls] = KeyArrays::of(key);
    // Null if the caller may not read the key.
    const char *shown =
        BuildIndexValueDescription(index_open(index_, NoLock), values.data(), nulls.data());
    Relation relation = table_open(table(), NoLock);
    ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
            errmsg("duplicate key value violates unique constraint \"%s\"", subject_.name),
            shown != nullptr ? errdetail("Key %s already exists.", shown) : 0,
            errtableconstraint(relation, subject_.name));
    pg_unreachable();
}

} // namespace advisory_ingest::guard
