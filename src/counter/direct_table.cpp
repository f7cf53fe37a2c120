#include "counter/direct_table.h"

namespace advisory_ingest {

namespace {

Relation open_primary_key(Relation table) {
    if (!table->rd_indexvalid)
        list_free(RelationGetIndexList(table));
    return index_open(table->rd_pkindex, AccessShareLock);
}

} // namespace

DirectTable::Filter &DirectTable::Filter::product(const Counter &counter, StrategyNumber strategy,
                                                  Datum value) {
    ScanKeyEntryInitializeWithInfo(
        &keys[count++], 0, 1, strategy, InvalidOid, counter.product.collation,
        strategy == BTEqualStrategyNumber ? counter.product_equals : counter.product_exceeds,
        value);
    return *this;
}

DirectTable::Filter &DirectTable::Filter::second(StrategyNumber strategy, RegProcedure function,
                                                 Datum value) {
    ScanKeyInit(&keys[count++], 2, strategy, function, value);
    return *this;
}

DirectTable::DirectTable(const Counter &counter, const CounterTable &table, LOCKMODE mode,
                         const Snapshot &latest)
    : counter_(counter), definition_(table), table_(table_open(table.id, NoLock)),
      index_(open_primary_key(table_)), slot_(table_slot_create(table_, nullptr)), latest_(latest) {
    // Only this lock holds off new triggers.
    if (mode == RowExclusiveLock)
        counter.require_unaltered_writes(table, table_);
}

void DirectTable::close() {
    ExecDropSingleTupleTableSlot(slot_);
    index_close(index_, NoLock);
    table_close(table_, NoLock);
}

void DirectTable::scan(Filter filter, Snapshot snapshot, FunctionRef<bool()> visit) {
    CHECK_FOR_INTERRUPTS();
    IndexScanDesc scan = compat::begin_index_scan(table_, index_, snapshot, filter.count);
    index_rescan(scan, filter.keys.data(), filter.count, nullptr, 0);
    while (index_getnext_slot(scan, filter.direction, slot_) && visit())
        CHECK_FOR_INTERRUPTS();
    ExecClearTuple(slot_);
    index_endscan(scan);
}

// Visits every version that some snapshot may see. Unlike a dirty scan, this cannot miss a row that
// is being updated: our snapshot keeps the old version alive.
void DirectTable::scan_versions(const Filter &filter, FunctionRef<bool()> visit) {
    SnapshotData not_dead{};
    InitNonVacuumableSnapshot(not_dead, GlobalVisTestFor(table_));
    scan(filter, &not_dead, visit);
}

// An ordinary scan would take predicate locks on index pages, and so set writers of unrelated
// products against each other. A writer depends only on the rows that it goes on to lock.
void DirectTable::scan_latest(const Filter &filter, FunctionRef<bool()> visit) {
    if (!IsolationIsSerializable())
        return scan(filter, latest_, visit);
    scan_versions(
        filter, [&] { return !table_tuple_satisfies_snapshot(table_, slot_, latest_) || visit(); });
}

void DirectTable::scan_possible(const Filter &filter, FunctionRef<void(bool)> visit) {
    scan_versions(filter, [&] {
        const TransactionId writer = current_version().writer;
        const bool is_current = table_tuple_satisfies_snapshot(table_, slot_, latest_);
        if (is_current ||
            (!TransactionIdIsCurrentTransactionId(writer) && XidInMVCCSnapshot(writer, latest_)))
            visit(is_current);
        return true;
    });
}

RowVersion DirectTable::current_version() const {
    slot_getallattrs(slot_);
    HeapTupleHeader header = ExecFetchSlotHeapTuple(slot_, false, nullptr)->t_data;
    const bool has_one_locker =
        (header->t_infomask & (HEAP_XMAX_INVALID | HEAP_XMAX_IS_MULTI)) == 0;
    return {slot_->tts_tid, HeapTupleHeaderGetXmin(header),
            has_one_locker ? HeapTupleHeaderGetRawXmax(header) : InvalidTransactionId};
}

TM_Result DirectTable::lock(const RowVersion &row, LockWaitPolicy wait, uint8 flags) {
    ItemPointerData address = row.address;
    TM_FailureData failure;
    return table_tuple_lock(table_, &address, latest_, slot_, GetCurrentCommandId(true),
                            LockTupleExclusive, wait, flags, &failure);
}

// The header was read without the page's lock, so this is a guess and only chooses what to try.
bool DirectTable::lock_if_free(const RowVersion &row) {
    const bool seems_busy = TransactionIdIsNormal(row.locker) &&
                            !TransactionIdIsCurrentTransactionId(row.locker) &&
                            XidInMVCCSnapshot(row.locker, latest_);
    return !seems_busy && lock_version(row, LockWaitSkip);
}

bool DirectTable::lock_unless_changed(const RowVersion &row) {
    const bool locked = lock_version(row, LockWaitBlock);
    if (!locked && IsolationUsesXactSnapshot())
        raise_serialization_failure();
    return locked;
}

bool DirectTable::lock_version(const RowVersion &row, LockWaitPolicy wait) {
    if (TransactionIdIsCurrentTransactionId(row.writer))
        return true;
    const bool locked = !is_after_snapshot(row.writer) && lock(row, wait, 0) == TM_Ok;
    // A pin would keep others from pruning the page while we wait elsewhere.
    ExecClearTuple(slot_);
    return locked;
}

// An update keeps its key, and checking that for uniqueness would walk all its old versions.
void DirectTable::add_index_entries(HeapTuple row, bool is_new) {
    std::array<Datum, CounterTable::max_columns> values;
    std::array<bool, CounterTable::max_columns> nulls;
    heap_deform_tuple(row, RelationGetDescr(table_), values.data(), nulls.data());
    for (const Oid id : oids(RelationGetIndexList(table_))) {
        Relation index = counter_.open_index(definition_, id, RowExclusiveLock);
        if (index->rd_index->indisready)
            index_insert(index, values.data(), nulls.data(), &row->t_self, table_,
                         is_new ? UNIQUE_CHECK_YES : UNIQUE_CHECK_NO, !is_new,
                         BuildIndexInfo(index));
        index_close(index, NoLock);
    }
}

bool DirectTable::needs_executor() const {
    const TupleConstr *constraints = RelationGetDescr(table_)->constr;
    return table_->trigdesc != nullptr || (constraints != nullptr && constraints->num_check > 0);
}

// Returns the row's address. The row is locked or new, so the statement waits for nobody.
ItemPointerData DirectTable::execute(Statement &write, std::span<const Datum> values) const {
    ItemPointerData address;
    as_role(counter_.owner, [&] {
        // The plan is kept, and a table that is small now may not stay so.
        set_locally("enable_seqscan", "off");
        with_spi([&] {
            const std::optional<Datum> written =
                write.run(values, {.snapshot = GetLatestSnapshot()}) == 1 ? result_field(0, 0)
                                                                          : std::nullopt;
            if (!written)
                elog(ERROR, "could not write a locked row of %s", definition_.contents);
            address = *reinterpret_cast<ItemPointer>(DatumGetPointer(*written));
        });
    });
    return address;
}

void DirectTable::remove(const RowVersion &row) {
    ItemPointerData address = row.address;
    if (needs_executor())
        execute(*definition_.remove, std::array{PointerGetDatum(&address)});
    else
        simple_heap_delete(table_, &address);
}

void DirectTable::insert_row(std::span<Datum> values) {
    if (needs_executor()) {
        execute(*definition_.insert, values);
        return;
    }
    std::array<bool, CounterTable::max_columns> nulls{};
    HeapTuple row = heap_form_tuple(RelationGetDescr(table_), values.data(), nulls.data());
    simple_heap_insert(table_, row);
    add_index_entries(row, true);
}

void DirectTable::raise_serialization_failure() const {
    ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
            errmsg("could not serialize access due to a concurrent update of counter \"%s\"",
                   counter_.subject.name),
            errhint("Retry the whole transaction."));
}

} // namespace advisory_ingest
