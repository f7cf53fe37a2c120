// Reading and writing the rows (product, shard, value) of one counter.
//
// This goes to the heap and the index directly, as SQL cannot say "lock this very version or
// nothing", look past the transaction's snapshot, or read without predicate locks. While the table
// has a trigger, such as pg_repack's, the writes themselves are statements, so that it fires.
#pragma once

#include "counter/counter.h"

namespace advisory_ingest {

// A shard's number tells who may insert it, so that no two transactions ever insert the same row.
//
//   0                       on a bounded counter, the product's gate (see stock.h)
//   1 to 1023               on a bounded counter, inserted by the gate's holder
//   up to 2^20 - 1          otherwise by the transaction that owns the number (see deposit.h)
//   2^20 + any of these     by the same transaction, for what exceeds max_small_value
//
// So a product that has no row of the last kind is too far from the limits of bigint to overflow.
inline constexpr int32 gate_shard = 0;
inline constexpr int32 first_large_shard = 1 << 20;
inline constexpr int64 max_small_value = (int64{1} << 62) / first_large_shard;

// One version of a row.
struct Shard {
    ItemPointerData address;
    int32 number;
    int64 value;
    TransactionId writer;
    TransactionId locker; // invalid if there is none, or several

    bool is_large() const { return number >= first_large_shard; }
};

// The least and the greatest that a total can come to, whichever open transactions commit.
struct TotalRange {
    Total least;
    Total greatest;
};

class ShardTable {
public:
    // The mode is AccessShareLock or RowExclusiveLock.
    ShardTable(const Counter &counter, LOCKMODE mode);
    void close();

    const Counter &counter() const { return counter_; }
    bool can_hold(int32 number, Total value) const;
    Total total_of(std::span<const Shard> shards) const;

    // As a query would see it.
    Total total_in_transaction(Datum product);

    // The reads below show what was committed, or written by us, at the last call of this.
    void look_again();
    // In the order of their numbers.
    std::span<Shard> shards_of(Datum product);
    std::optional<Shard> find(Datum product, int32 number);
    bool has_shards(Datum product);
    // For a bounded counter; stops reading as soon as it can tell.
    bool has_at_least(Datum product, int64 amount);
    // Up to that many products after the given one, or from the start.
    std::span<Datum> products_after(std::optional<Datum> product, size_t limit);
    // These two see the rows of open transactions too.
    bool has_large_shard(Datum product);
    TotalRange possible_totals(Datum product);

    // A row that this transaction keeps updating. Nobody can prune its old versions yet, so finding
    // it through the index would get slower each time. With no number, the one updated last.
    std::optional<Shard> busy_own_shard(Datum product, std::optional<int32> number = std::nullopt);

    // Whether another transaction held the row at the last look. Much cheaper than a failed lock.
    bool seems_busy(const Shard &shard) const;
    // Locks that version, or nothing if it is no longer the latest. Above READ COMMITTED, one that
    // is newer than the snapshot is never locked: we would see both our update and an old version.
    bool lock_version(const Shard &shard, LockWaitPolicy wait);
    // Waits for the row and locks its latest version; nothing if it was deleted.
    std::optional<Shard> lock_latest(const Shard &shard);

    // The caller has locked the row, and writes it at most once between looks.
    void update(Datum product, const Shard &shard, int64 value);
    void remove(const Shard &shard);
    void insert(Datum product, int32 number, int64 value);
    // Anybody may insert a gate. If somebody else has, waits for the outcome and returns false.
    bool insert_gate(Datum product, int64 value);

    [[noreturn]] void raise_serialization_failure() const;

private:
    enum Column : AttrNumber { product_column = 1, number_column, value_column };
    struct Filter;

    template <typename Visit>
    void scan(Filter filter, Snapshot snapshot, Visit visit);
    template <typename Visit>
    void scan_versions(Filter filter, Visit visit);
    template <typename Visit>
    void scan_latest(Filter filter, Visit visit);
    template <typename Visit>
    void scan_product(Datum product, Visit visit);
    Filter rows_of(Datum product) const;

    Shard current_shard() const;
    Datum current_product() const;
    TM_Result lock(const Shard &shard, LockWaitPolicy wait, uint8 flags);
    ItemPointerData write_value(const Shard &shard, int64 value);
    bool needs_executor() const;
    ItemPointerData execute(Statement &write, std::initializer_list<Datum> values) const;
    ItemPointerData update_directly(ItemPointerData address, int32 number, int64 value);
    void add_index_entries(HeapTuple row, bool is_new);
    uint64 hint_key(Datum product) const;

    const Counter &counter_;
    Relation table_;
    Relation index_;
    TupleTableSlot *slot_;
    Snapshot snapshot_ = InvalidSnapshot;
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
