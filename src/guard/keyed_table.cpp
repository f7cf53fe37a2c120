#include "guard/keyed_table.h"

#include "guard/definition.h"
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

} // namespace

bool is_index(Oid relation) {
    const char kind = get_rel_relkind(relation);
    return kind == RELKIND_INDEX || kind == RELKIND_PARTITIONED_INDEX;
}

bool is_complete(Oid index) {
    return OidIsValid(index) && get_index_isvalid(index);
}

NamedIndex NamedIndex::of(Oid index) {
    const char *name = get_rel_name(index);
    if (name == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index with OID %u does not exist", index));
    if (const size_t suffix = std::string_view(name).rfind("_ccold");
        suffix != std::string_view::npos)
        if (const char *former = pnstrdup(name, suffix);
            OidIsValid(find_index(IndexGetRelation(index, true), former)))
            return {index, former};
    return {index, name};
}

// The relation cache has both facts as of one moment.
bool NamedIndex::was_complete() const {
    if (!OidIsValid(oid))
        return false;
    Relation index = index_open(oid, AccessShareLock);
    const bool complete =
        index->rd_index->indisvalid ||
        (index->rd_index->indisready && strcmp(RelationGetRelationName(index), name) != 0);
    index_close(index, NoLock);
    return complete;
}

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
    add_leaves(table, index);
}

void KeyedTable::add_leaves(Oid table, Oid index) {
    if (get_rel_relkind(table) != RELKIND_PARTITIONED_TABLE) {
        Relation heap = table_open(table, NoLock);
        if (heap->rd_tableam != GetHeapamTableAmRoutine())
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("%s \"%s\" cannot cover table \"%s\", which is not a heap",
                           subject_.noun, subject_.name, RelationGetRelationName(heap)));
        table_close(heap, NoLock);
        Relation relation = index_open(index, NoLock);
        leaves_.push_back({table, index, BTreePeek(relation)});
        if (relation->rd_index->indcheckxmin)
            builders_.push_back(HeapTupleHeaderGetXmin(relation->rd_indextuple->t_data));
        index_close(relation, NoLock);
        return;
    }

    // A partition that is being detached counts until it is gone: older transactions still use it.
    const auto children_of = [](Oid parent) {
        return find_inheritance_children_extended(parent, false, NoLock, nullptr, nullptr);
    };
    const List *partitions = children_of(table);
    // These locks make REINDEX CONCURRENTLY keep up the indexes that are listed next.
    for (const ListCell &cell : cells(partitions))
        dependencies_->add(lfirst_oid(&cell), AccessShareLock);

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
            dependencies_->add(found->index, AccessShareLock);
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

LockId KeyedTable::lock_for(IndexKey key) const {
    return {LockKind::guard_key, table(), static_cast<uint32>(rules_->hash(key, seed_))};
}

bool KeyedTable::may_hold(Leaf &leaf, IndexKey key) {
    Relation index = index_open(leaf.index, NoLock);
    const bool found = leaf.peek.may_hold(index, key);
    index_close(index, NoLock);
    return found;
}

KeyedTable::Scan::Scan(const Leaf &leaf, std::span<ScanKeyData> keys)
    : table(table_open(leaf.table, NoLock)), index(index_open(leaf.index, NoLock)),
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
TransactionId KeyedTable::count(IndexKey key, int enough, ChangingRow changing,
                                Census &census) const {
    for (Snapshot before_scan = GetActiveSnapshot();; before_scan = GetLatestSnapshot()) {
        CHECK_FOR_INTERRUPTS();
        census = {};
        TransactionId inserter = InvalidTransactionId;
        TransactionId changer = InvalidTransactionId;
        bool may_have_missed = false;

        PushActiveSnapshot(before_scan);
        for_each_version(key, enough > 1, [&](size_t, Relation table, TupleTableSlot *row) {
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
        lock_and_probe(subject_, {&lock, 1}, [&] { return count(key, enough, changing, census); });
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
    std::array<Datum, INDEX_MAX_KEYS> values{};
    std::array<bool, INDEX_MAX_KEYS> nulls{};
    std::ranges::transform(key, values.begin(), &NullableDatum::value);
    std::ranges::transform(key, nulls.begin(), &NullableDatum::isnull);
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
