// Reading and writing the rows (product, shard, value) of one counter.
#pragma once

#include "counter/hold_table.h"

namespace advisory_ingest {

// A shard's number tells who may insert it, so that no two transactions ever insert the same row.
//
//   0                       on a bounded counter, the product's gate (see stock.h)
//   1 to 1023               on a bounded counter, inserted by the gate's holder
//   up to 2^20 - 1          otherwise by the transaction that owns the number (see deposit.h)
//   2^20 + any of these     by the same transaction, for what exceeds max_small_value
//
// So a product that has no row of the last kind is too far from the limits of bigint to overflow.
// Once it has one it keeps one, even if empty, as the units may have gone into holds.
inline constexpr int32 gate_shard = 0;
inline constexpr int32 first_large_shard = 1 << 20;
inline constexpr int64 max_small_value = (int64{1} << 62) / first_large_shard;

struct Shard : RowVersion {
    int32 number;
    int64 value;

    bool is_large() const { return number >= first_large_shard; }
};

class ShardTable : public DirectTable {
public:
    // The mode is AccessShareLock or RowExclusiveLock.
    ShardTable(const Counter &counter, LOCKMODE mode);
    void close();

    // Of a bounded counter. It shares the snapshot of look_again(), and is closed with this table.
    HoldTable &holds();
    // For a caller that has a snapshot already. False if the table of holds may have been rewritten
    // since, before this call locked it. That snapshot would miss its rows, so this takes a new
    // one.
    bool open_holds();

    bool can_hold(int32 number, Total value) const;
    Total total_of(std::span<const Shard> shards) const;

    // As a query would see it, with the units of expired holds.
    Total total_in_transaction(Datum product);

    // Takes a new snapshot, the "last look". The reads below show what it does.
    void look_again();
    // In the order of their numbers.
    std::span<Shard> shards_of(Datum product);
    std::optional<Shard> find(Datum product, int32 number);
    bool has_shards(Datum product);
    // A bounded counter's units in these rows. It stops counting once there are enough.
    Total units_up_to(Datum product, int64 enough);
    // Up to that many products after the given one, or from the start.
    std::span<Datum> products_after(std::optional<Datum> product, size_t limit);
    // Raises if the total could leave the range of bigint, whichever transactions commit and holds
    // expire.
    void check_total(Datum product);

    // A row that this transaction keeps updating. Nobody can prune its old versions yet, so finding
    // it through the index would get slower each time. With no number, the one updated last.
    std::optional<Shard> busy_own_shard(Datum product, std::optional<int32> number = std::nullopt);

    // Waits for the row and locks its latest version; nothing if it was deleted.
    std::optional<Shard> lock_latest(const Shard &shard);

    // The caller has locked the row, and writes it at most once between looks.
    void update(Datum product, const Shard &shard, int64 value);
    void insert(Datum product, int32 number, int64 value);
    // Anybody may insert a gate. If somebody else has, waits for the outcome and returns false.
    bool insert_gate(Datum product, int64 value);

private:
    enum Column : AttrNumber { product_column = 1, number_column, value_column };

    void scan_product(Datum product, FunctionRef<bool(const Shard &)> visit);
    Filter rows_numbered(Datum product, StrategyNumber strategy, RegProcedure function,
                         int32 number) const {
        return rows_of(product).second(strategy, function, Int32GetDatum(number));
    }

    bool has_large_shard(Datum product);
    Shard current_shard() const;
    Datum current_product() const;
    ItemPointerData update_directly(ItemPointerData address, int32 number, int64 value);
    uint64 hint_key(Datum product) const;

    LOCKMODE mode_;
    Snapshot snapshot_ = InvalidSnapshot;
    std::optional<HoldTable> holds_;
};

// Runs body(ShardTable &) so that its lock timeouts, cancels and deadlocks name the counter.
template <typename Body>
void with_shards(const Counter &counter, Body body) {
    with_error_context([&] { errcontext("updating counter \"%s\"", counter.subject.name); },
                       [&] {
                           ShardTable table(counter, RowExclusiveLock);
                           body(table);
                           table.close();
                       });
}

} // namespace advisory_ingest
