#include "counter/shard_table.h"

namespace advisory_ingest {

namespace {

// Where this transaction last put a product's row. It is only a hint, and is checked before use.
struct Hint {
    uint64 key;
    ItemPointerData address;
};

HTAB *hints = nullptr; // lives in TopTransactionContext

void remember_address(uint64 key, ItemPointerData address) {
    if (hints == nullptr) {
        static MemoryContextCallback forget_hints{[](void *) { hints = nullptr; }, nullptr,
                                                  nullptr};
        HASHCTL control{};
        control.keysize = sizeof(Hint::key);
        control.entrysize = sizeof(Hint);
        control.hcxt = TopTransactionContext;
        hints = hash_create("advisory_ingest own shards", 16, &control,
                            HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
        MemoryContextRegisterResetCallback(TopTransactionContext, &forget_hints);
    }
    static_cast<Hint *>(hash_search(hints, &key, HASH_ENTER, nullptr))->address = address;
}

// A product's key leads to the row that was updated last, and this one to the row of that number.
uint64 key_of_row(uint64 product_key, int32 number) {
    return product_key + 1 + number;
}

Relation open_primary_key(Relation table) {
    if (!table->rd_indexvalid)
        list_free(RelationGetIndexList(table));
    return index_open(table->rd_pkindex, AccessShareLock);
}

} // namespace

struct ShardTable::Filter {
    std::array<ScanKeyData, 2> keys;
    int count = 0;

    Filter &product(const Counter &counter, StrategyNumber strategy, Datum value) {
        ScanKeyEntryInitializeWithInfo(
            &keys[count++], 0, product_column, strategy, InvalidOid, counter.product.collation,
            strategy == BTEqualStrategyNumber ? counter.product_equals : counter.product_exceeds,
            value);
        return *this;
    }
    Filter &number(StrategyNumber strategy, RegProcedure function, int32 value) {
        ScanKeyInit(&keys[count++], number_column, strategy, function, Int32GetDatum(value));
        return *this;
    }
};

ShardTable::ShardTable(const Counter &counter, LOCKMODE mode)
    : counter_(counter), table_(table_open(counter.shard_table, mode)),
      index_(open_primary_key(table_)), slot_(table_slot_create(table_, nullptr)) {
    // Only this lock holds off new triggers.
    if (mode == RowExclusiveLock)
        require_unaltered_writes(counter.subject.name, table_);
}

void ShardTable::close() {
    ExecDropSingleTupleTableSlot(slot_);
    UnregisterSnapshot(snapshot_);
    index_close(index_, NoLock);
    table_close(table_, NoLock);
    // Lets the rest of the caller's statement read the new totals.
    CommandCounterIncrement();
}

// Only the gate of a bounded counter is ever negative, and then by no more than the initial value.
bool ShardTable::can_hold(int32 number, Total value) const {
    if (number >= first_large_shard)
        return fits_bigint(value);
    return value <= max_small_value && (counter_.bounded || value >= -max_small_value);
}

Total ShardTable::total_of(std::span<const Shard> shards) const {
    Total total = counter_.initial;
    for (const Shard &shard : shards)
        total += shard.value;
    return total;
}

void ShardTable::look_again() {
    CommandCounterIncrement();
    UnregisterSnapshot(std::exchange(snapshot_, InvalidSnapshot));
    snapshot_ = RegisterSnapshot(GetLatestSnapshot());
}

Shard ShardTable::current_shard() const {
    slot_getallattrs(slot_);
    HeapTupleHeader header = ExecFetchSlotHeapTuple(slot_, false, nullptr)->t_data;
    const bool has_one_locker =
        (header->t_infomask & (HEAP_XMAX_INVALID | HEAP_XMAX_IS_MULTI)) == 0;
    return {slot_->tts_tid, DatumGetInt32(slot_->tts_values[number_column - 1]),
            DatumGetInt64(slot_->tts_values[value_column - 1]), HeapTupleHeaderGetXmin(header),
            has_one_locker ? HeapTupleHeaderGetRawXmax(header) : InvalidTransactionId};
}

// After current_shard().
Datum ShardTable::current_product() const {
    return counter_.product.untoasted(slot_->tts_values[product_column - 1]);
}

ShardTable::Filter ShardTable::rows_of(Datum product) const {
    return Filter().product(counter_, BTEqualStrategyNumber, product);
}

// Goes on while visit(Shard) returns true.
template <typename Visit>
void ShardTable::scan(Filter filter, Snapshot snapshot, Visit visit) {
    CHECK_FOR_INTERRUPTS();
    IndexScanDesc scan = compat::begin_index_scan(table_, index_, snapshot, filter.count);
    index_rescan(scan, filter.keys.data(), filter.count, nullptr, 0);
    while (index_getnext_slot(scan, ForwardScanDirection, slot_) && visit(current_shard()))
        CHECK_FOR_INTERRUPTS();
    ExecClearTuple(slot_);
    index_endscan(scan);
}

// Visits every version that some snapshot may see. Unlike a dirty scan, this cannot miss a row that
// is being updated: our snapshot keeps the old version alive.
template <typename Visit>
void ShardTable::scan_versions(Filter filter, Visit visit) {
    SnapshotData not_dead{};
    InitNonVacuumableSnapshot(not_dead, GlobalVisTestFor(table_));
    scan(filter, &not_dead, visit);
}

// An ordinary scan would take predicate locks on index pages, and so set writers of unrelated
// products against each other. A writer depends only on the rows that it goes on to lock.
template <typename Visit>
void ShardTable::scan_latest(Filter filter, Visit visit) {
    if (!IsolationIsSerializable())
        return scan(filter, snapshot_, visit);
    scan_versions(filter, [&](const Shard &shard) {
        return !table_tuple_satisfies_snapshot(table_, slot_, snapshot_) || visit(shard);
    });
}

// A scan walks every old version of the rows that this transaction keeps updating. If there are
// such rows, this steps from number to number instead, so that find() can go straight to them.
template <typename Visit>
void ShardTable::scan_product(Datum product, Visit visit) {
    if (!busy_own_shard(product))
        return scan_latest(rows_of(product), visit);
    for (int32 number = -1;;) {
        CHECK_FOR_INTERRUPTS();
        const int32 previous = number;
        scan(rows_of(product).number(BTGreaterStrategyNumber, F_INT4GT, previous), SnapshotAny,
             [&](const Shard &any_version) {
                 number = any_version.number;
                 return false;
             });
        if (number == previous)
            return;
        if (const std::optional<Shard> shard = find(product, number); shard && !visit(*shard))
            return;
    }
}

Total ShardTable::total_in_transaction(Datum product) {
    if (!IsolationUsesXactSnapshot() && busy_own_shard(product)) {
        look_again();
        return total_of(shards_of(product));
    }
    Snapshot snapshot = RegisterSnapshot(GetTransactionSnapshot());
    Total total = counter_.initial;
    scan(rows_of(product), snapshot, [&](const Shard &shard) {
        total += shard.value;
        return true;
    });
    UnregisterSnapshot(snapshot);
    return total;
}

std::span<Shard> ShardTable::shards_of(Datum product) {
    Vector<Shard> shards;
    scan_product(product, [&](const Shard &shard) {
        shards.push_back(shard);
        return true;
    });
    return {shards.data(), shards.size()};
}

std::optional<Shard> ShardTable::find(Datum product, int32 number) {
    std::optional<Shard> found = busy_own_shard(product, number);
    if (found)
        return found;
    scan_latest(rows_of(product).number(BTEqualStrategyNumber, F_INT4EQ, number),
                [&](const Shard &shard) {
                    found = shard;
                    return false;
                });
    return found;
}

bool ShardTable::has_shards(Datum product) {
    bool found = false;
    scan_product(product, [&](const Shard &) {
        found = true;
        return false;
    });
    return found;
}

// The gate comes first, and after it the sum can only grow.
bool ShardTable::has_at_least(Datum product, int64 amount) {
    Total total = counter_.initial;
    scan_product(product, [&](const Shard &shard) {
        total += shard.value;
        return total < amount;
    });
    return total >= amount;
}

std::span<Datum> ShardTable::products_after(std::optional<Datum> product, size_t limit) {
    const KeyColumn &column = counter_.product;
    Vector<Datum> products;
    scan_latest(product ? Filter().product(counter_, BTGreaterStrategyNumber, *product) : Filter(),
                [&](const Shard &) {
                    const Datum next = current_product();
                    if (products.empty() || !column.equal(products.back(), next))
                        products.push_back(datumCopy(next, column.by_value, column.length));
                    return products.size() < limit;
                });
    return {products.data(), products.size()};
}

bool ShardTable::has_large_shard(Datum product) {
    bool found = false;
    scan_versions(
        rows_of(product).number(BTGreaterEqualStrategyNumber, F_INT4GE, first_large_shard),
        [&](const Shard &) {
            found = true;
            return false;
        });
    return found;
}

TotalRange ShardTable::possible_totals(Datum product) {
    struct Row {
        int32 number;
        int64 least;
        int64 greatest;
        bool exists; // whatever becomes of open transactions
    };
    Vector<Row> rows;
    scan_versions(rows_of(product), [&](const Shard &shard) {
        const bool is_current = table_tuple_satisfies_snapshot(table_, slot_, snapshot_);
        if (!is_current && (TransactionIdIsCurrentTransactionId(shard.writer) ||
                            !XidInMVCCSnapshot(shard.writer, snapshot_)))
            return true;
        if (rows.empty() || rows.back().number != shard.number)
            rows.push_back({shard.number, shard.value, shard.value, false});
        Row &row = rows.back();
        row = {row.number, std::min(row.least, shard.value), std::max(row.greatest, shard.value),
               row.exists || is_current};
        return true;
    });

    TotalRange range{counter_.initial, counter_.initial};
    for (const Row &row : rows) {
        range.least += row.exists ? row.least : std::min<int64>(row.least, 0);
        range.greatest += row.exists ? row.greatest : std::max<int64>(row.greatest, 0);
    }
    return range;
}

uint64 ShardTable::hint_key(Datum product) const {
    return counter_.product.hash(product, counter_.shard_table);
}

std::optional<Shard> ShardTable::busy_own_shard(Datum product, std::optional<int32> number) {
    if (hints == nullptr)
        return std::nullopt;
    const uint64 key = number ? key_of_row(hint_key(product), *number) : hint_key(product);
    auto *hint = static_cast<Hint *>(hash_search(hints, &key, HASH_FIND, nullptr));
    // The table may have been truncated or rewritten since.
    if (hint == nullptr ||
        ItemPointerGetBlockNumber(&hint->address) >= RelationGetNumberOfBlocks(table_) ||
        !table_tuple_fetch_row_version(table_, &hint->address, SnapshotSelf, slot_))
        return std::nullopt;
    const Shard shard = current_shard();
    const bool is_ours = TransactionIdIsCurrentTransactionId(shard.writer) &&
                         shard.number == number.value_or(shard.number) &&
                         counter_.product.equal(current_product(), product);
    ExecClearTuple(slot_);
    return is_ours ? std::optional(shard) : std::nullopt;
}

TM_Result ShardTable::lock(const Shard &shard, LockWaitPolicy wait, uint8 flags) {
    ItemPointerData address = shard.address;
    TM_FailureData failure;
    return table_tuple_lock(table_, &address, snapshot_, slot_, GetCurrentCommandId(true),
                            LockTupleExclusive, wait, flags, &failure);
}

// The header was read without the page's lock, so this is a guess and only chooses what to try.
bool ShardTable::seems_busy(const Shard &shard) const {
    return TransactionIdIsNormal(shard.locker) &&
           !TransactionIdIsCurrentTransactionId(shard.locker) &&
           XidInMVCCSnapshot(shard.locker, snapshot_);
}

bool ShardTable::lock_version(const Shard &shard, LockWaitPolicy wait) {
    if (TransactionIdIsCurrentTransactionId(shard.writer))
        return true;
    const bool locked = !is_after_snapshot(shard.writer) && lock(shard, wait, 0) == TM_Ok;
    // A pin would keep others from pruning the page while we wait elsewhere.
    ExecClearTuple(slot_);
    return locked;
}

std::optional<Shard> ShardTable::lock_latest(const Shard &shard) {
    if (IsolationUsesXactSnapshot()) {
        if (!lock_version(shard, LockWaitBlock))
            raise_serialization_failure();
        return shard;
    }
    std::optional<Shard> latest;
    if (lock(shard, LockWaitBlock, TUPLE_LOCK_FLAG_FIND_LAST_VERSION) == TM_Ok)
        latest = current_shard();
    ExecClearTuple(slot_);
    return latest;
}

void ShardTable::update(Datum product, const Shard &shard, int64 value) {
    const ItemPointerData address = write_value(shard, value);
    if (TransactionIdIsCurrentTransactionId(shard.writer)) {
        const uint64 key = hint_key(product);
        remember_address(key, address);
        remember_address(key_of_row(key, shard.number), address);
    }
}

bool ShardTable::insert_gate(Datum product, int64 value) {
    // A gate that was dropped after the transaction's snapshot would count along with the new one.
    if (IsolationUsesXactSnapshot())
        scan_versions(
            rows_of(product).number(BTEqualStrategyNumber, F_INT4EQ, gate_shard),
            [&](const Shard &) {
                if (table_tuple_satisfies_snapshot(table_, slot_, GetTransactionSnapshot()))
                    raise_serialization_failure();
                return true;
            });
    bool inserted = false;
    as_role(counter_.owner, [&] {
        with_spi([&] {
            inserted = counter_.statements.insert_gate->run({product, Int64GetDatum(value)}) > 0;
        });
    });
    return inserted;
}

void ShardTable::raise_serialization_failure() const {
    ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
            errmsg("could not serialize access due to a concurrent update of counter \"%s\"",
                   counter_.subject.name),
            errhint("Retry the whole transaction."));
}

} // namespace advisory_ingest
