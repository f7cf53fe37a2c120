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
        on_reset(
            TopTransactionContext, [](void *) { hints = nullptr; }, nullptr);
        hints = create_hash_table<Hint, decltype(Hint::key)>(TopTransactionContext);
    }
    static_cast<Hint *>(hash_search(hints, &key, HASH_ENTER, nullptr))->address = address;
}

// A product's key leads to the row that was updated last, and this one to the row of that number.
uint64 key_of_row(uint64 product_key, int32 number) {
    return product_key + 1 + number;
}

const CounterTable &lock_shards(const Counter &counter, LOCKMODE mode) {
    LockRelationOid(counter.shard_table.id, mode);
    return counter.shard_table;
}

} // namespace

ShardTable::ShardTable(const Counter &counter, LOCKMODE mode)
    : DirectTable(counter, lock_shards(counter, mode), mode, snapshot_), mode_(mode) {}

HoldTable &ShardTable::holds() {
    if (!holds_) // the caller may be in a scratch context
        in_context(slot_->tts_mcxt, [&] { holds_.emplace(counter_, mode_, snapshot_); });
    return *holds_; // NOLINT(bugprone-unchecked-optional-access)
}

bool ShardTable::open_holds() {
    const bool was_open = holds_.has_value();
    holds();
    if (was_open || !counter_.dependencies->is_stale())
        return true;
    look_again();
    return false;
}

void ShardTable::close() {
    if (holds_)
        holds_->close();
    UnregisterSnapshot(snapshot_);
    DirectTable::close();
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
    return {current_version(), DatumGetInt32(field(number_column)),
            DatumGetInt64(field(value_column))};
}

Datum ShardTable::current_product() const {
    slot_getallattrs(slot_);
    return counter_.product.untoasted(field(product_column));
}

// A scan walks every old version of the rows that this transaction keeps updating. If there are
// such rows, this steps from number to number instead, so that find() can go straight to them.
void ShardTable::scan_product(Datum product, FunctionRef<bool(const Shard &)> visit) {
    if (!busy_own_shard(product))
        return scan_latest(rows_of(product), [&] { return visit(current_shard()); });
    for (int32 number = -1;;) {
        CHECK_FOR_INTERRUPTS();
        const int32 previous = number;
        scan(rows_numbered(product, BTGreaterStrategyNumber, F_INT4GT, previous), SnapshotAny, [&] {
            number = current_shard().number;
            return false;
        });
        if (number == previous)
            return;
        if (const std::optional<Shard> shard = find(product, number); shard && !visit(*shard))
            return;
    }
}

Total ShardTable::total_in_transaction(Datum product) {
    const auto expired = [&](Snapshot snapshot) {
        return counter_.bounded ? holds().expired_units(product, snapshot) : 0;
    };
    if (counter_.bounded)
        open_holds();
    if (!IsolationUsesXactSnapshot() && busy_own_shard(product)) {
        look_again();
        return total_of(shards_of(product)) + expired(snapshot_);
    }
    Snapshot snapshot = RegisterSnapshot(GetTransactionSnapshot());
    Total total = counter_.initial + expired(snapshot);
    scan(rows_of(product), snapshot, [&] {
        total += current_shard().value;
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
    scan_latest(rows_numbered(product, BTEqualStrategyNumber, F_INT4EQ, number), [&] {
        found = current_shard();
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
Total ShardTable::units_up_to(Datum product, int64 enough) {
    Total total = counter_.initial;
    scan_product(product, [&](const Shard &shard) {
        total += shard.value;
        return total < enough;
    });
    return total;
}

std::span<Datum> ShardTable::products_after(std::optional<Datum> product, size_t limit) {
    const KeyColumn &column = counter_.product;
    Vector<Datum> products;
    scan_latest(product ? Filter().product(counter_, BTGreaterStrategyNumber, *product) : Filter(),
                [&] {
                    const Datum next = current_product();
                    if (products.empty() || !column.equal(products.back(), next))
                        products.push_back(datumCopy(next, column.by_value, column.length));
                    return products.size() < limit;
                });
    return {products.data(), products.size()};
}

bool ShardTable::has_large_shard(Datum product) {
    bool found = false;
    scan_versions(rows_numbered(product, BTGreaterEqualStrategyNumber, F_INT4GE, first_large_shard),
                  [&] {
                      found = true;
                      return false;
                  });
    return found;
}

void ShardTable::check_total(Datum product) {
    constexpr Total most_in_small_shards = Total{max_small_value} * first_large_shard;
    if (fits_bigint(counter_.initial + most_in_small_shards) &&
        fits_bigint(counter_.initial - most_in_small_shards) && !has_large_shard(product))
        return;

    if (counter_.bounded)
        open_holds();
    look_again();
    struct Row {
        int32 number;
        int64 least;
        int64 greatest;
        bool exists; // whatever becomes of open transactions
    };
    Vector<Row> rows;
    scan_possible(rows_of(product), [&](bool is_current) {
        const Shard shard = current_shard();
        if (rows.empty() || rows.back().number != shard.number)
            rows.push_back({shard.number, shard.value, shard.value, false});
        Row &row = rows.back();
        row = {row.number, std::min(row.least, shard.value), std::max(row.greatest, shard.value),
               row.exists || is_current};
    });

    Total least = counter_.initial;
    Total greatest = counter_.initial + (counter_.bounded ? holds().possible_units(product) : 0);
    for (const Row &row : rows) {
        least += row.exists ? row.least : std::min<int64>(row.least, 0);
        greatest += row.exists ? row.greatest : std::max<int64>(row.greatest, 0);
    }
    if (!fits_bigint(least) || !fits_bigint(greatest))
        counter_.raise_overflow(product);
}

uint64 ShardTable::hint_key(Datum product) const {
    return counter_.product.hash(product, counter_.shard_table.id);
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

std::optional<Shard> ShardTable::lock_latest(const Shard &shard) {
    if (IsolationUsesXactSnapshot())
        return lock_unless_changed(shard) ? std::optional(shard) : std::nullopt;
    std::optional<Shard> latest;
    if (lock(shard, LockWaitBlock, TUPLE_LOCK_FLAG_FIND_LAST_VERSION) == TM_Ok)
        latest = current_shard();
    ExecClearTuple(slot_);
    return latest;
}

// The stored product is kept, as an equal one can have other bytes and so rule out a HOT update.
ItemPointerData ShardTable::update_directly(ItemPointerData address, int32 number, int64 value) {
    if (!table_tuple_fetch_row_version(table_, &address, SnapshotAny, slot_))
        elog(ERROR, "could not fetch a locked shard");
    slot_getallattrs(slot_);
    std::array values{field(product_column), Int32GetDatum(number), Int64GetDatum(value)};
    HeapTuple row = heap_form_tuple(RelationGetDescr(table_), values.data(), slot_->tts_isnull);
    ExecClearTuple(slot_);

    compat::update_heap_row(table_, &address, row);
    if (!HeapTupleIsHeapOnly(row))
        add_index_entries(row, false);
    return row->t_self;
}

void ShardTable::update(Datum product, const Shard &shard, int64 value) {
    const ItemPointerData address =
        needs_executor()
            ? execute(*counter_.update_shard,
                      std::array{PointerGetDatum(&shard.address), Int64GetDatum(value)})
            : update_directly(shard.address, shard.number, value);
    if (TransactionIdIsCurrentTransactionId(shard.writer)) {
        const uint64 key = hint_key(product);
        remember_address(key, address);
        remember_address(key_of_row(key, shard.number), address);
    }
}

void ShardTable::insert(Datum product, int32 number, int64 value) {
    std::array values{product, Int32GetDatum(number), Int64GetDatum(value)};
    insert_row(values);
}

bool ShardTable::insert_gate(Datum product, int64 value) {
    // A gate that was dropped after the transaction's snapshot would count along with the new one.
    if (IsolationUsesXactSnapshot())
        scan_versions(rows_numbered(product, BTEqualStrategyNumber, F_INT4EQ, gate_shard), [&] {
            if (table_tuple_satisfies_snapshot(table_, slot_, GetTransactionSnapshot()))
                raise_serialization_failure();
            return true;
        });
    bool inserted = false;
    as_role(counter_.owner, [&] {
        with_spi([&] {
            inserted = counter_.insert_gate->run({product, Int64GetDatum(value)}) > 0;
        });
    });
    return inserted;
}

} // namespace advisory_ingest
