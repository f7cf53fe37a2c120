// What a connection knows of a counter.
//
// A product's total is the counter's initial value plus the values of the product's rows in the
// table of shards, and the units of its expired holds. Requests are claimed in the ledger first,
// and only then are rows touched.
#pragma once

#include "keys/key_reader.h"
#include "ledger/ledger.h"
#include "server/statement.h"

namespace advisory_ingest {

inline constexpr int32 max_shards = 1024;

// Wide enough for any sum of amounts.
using Total = __int128;

// The third column of a bounded counter's keys. See dropped_products.h and take_state.h.
enum class RequestKind : char {
    increment = 'i',
    take = 't',
    take_after_drop = 'd',
    asked = 'a',
    kept = 'k'
};

// The table of shards or of holds. Rows are written directly, so it must be just as it was made.
struct CounterTable {
    static constexpr size_t max_columns = 6;

    const char *contents; // "shards" or "holds"
    Oid id;
    int key_columns;
    std::span<const Oid> types; // without domains
    // They run as the owner, for a table that has triggers or checks.
    Statement *insert;
    Statement *remove;
};

struct Counter {
    Subject subject; // its relation is the log
    CounterTable shard_table;
    CounterTable hold_table; // if it is bounded
    Oid owner;
    int32 shards;
    bool bounded;
    int64 initial;
    Retention retention;
    std::span<const ColumnType> key_types; // of the log
    KeyColumn product;
    KeyColumn request;
    KeyReader *product_reader;
    KeyReader *request_reader;
    FmgrInfo *product_order;
    FmgrInfo *product_equals;
    FmgrInfo *product_exceeds;
    Statement *insert_gate;
    Statement *update_shard;
    // Where this connection looks first, so that it mostly meets a free shard and its own rows.
    mutable int32 last_owned;
    mutable int32 last_taken_from = 0;
    // How often takes on this connection have used an expired hold, and the last that did.
    mutable size_t holds_taken_from = 0;
    mutable TransactionId last_returner = InvalidTransactionId;

    // Tells when the table of holds may have changed since it was checked.
    const Dependencies *dependencies = nullptr;
    mutable bool are_holds_checked = false;

    // Locks it against being dropped. The caller checks rights.
    static const Counter &named(Datum name);

    // Locks the ledger, which reading a total does not need.
    const LedgerStorage &storage() const;
    // Locks the table of holds, which most takes do not need.
    const CounterTable &lock_holds(LOCKMODE mode) const;

    // Raises unless the index is the table's primary key, or the copy of it that REINDEX
    // CONCURRENTLY makes. Another can appear at any time before a call's first write.
    Relation open_index(const CounterTable &table, Oid index, LOCKMODE mode) const;
    // Raises if a rule or trigger could change what is written.
    void require_unaltered_writes(const CounterTable &table, Relation relation) const;

    std::span<Datum> read_products(const Argument &products) const;
    int compare(Datum left, Datum right) const {
        return DatumGetInt32(FunctionCall2Coll(product_order, product.collation, left, right));
    }
    [[noreturn]] void raise_overflow(Datum of_product) const;
};

struct Line {
    Datum product;
    int64 amount;
};

// One line for each product, with the sum of its amounts, in the order in which rows are locked.
std::span<Line> merge_lines(const Counter &counter, std::span<Line> lines);

inline bool fits_bigint(Total value) {
    return value >= PG_INT64_MIN && value <= PG_INT64_MAX;
}

} // namespace advisory_ingest
