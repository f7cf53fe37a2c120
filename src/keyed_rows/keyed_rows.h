// A table as get-or-create and upserts see it: how to compute a row's key, find the row and insert
// it.
#pragma once

#include "keyed_rows/index_choice.h"
#include "keys/key_reader.h"
#include "keys/row_reader.h"
#include "probe/keyed_table.h"
#include "server/insertion.h"
#include "server/row_security.h"

namespace advisory_ingest::keyed_rows {

// A row of the table, with a value for each of its columns, dropped ones included.
struct Row {
    std::span<Datum> values;
    std::span<bool> nulls;

    NullableDatum operator[](int number) const { return {values[number - 1], nulls[number - 1]}; }
};

// Where a row version lies.
struct Place {
    Oid partition;
    ItemPointerData position;

    bool operator==(const Place &other) const { return numbers() == other.numbers(); }
    bool operator<(const Place &other) const { return numbers() < other.numbers(); }

private:
    std::array<uint32, 3> numbers() const {
        auto *pointer = const_cast<ItemPointer>(&position);
        return {partition, ItemPointerGetBlockNumber(pointer), ItemPointerGetOffsetNumber(pointer)};
    }
};

// A row that a caller asks for. The columns that are not given take their defaults.
struct WantedRow {
    std::span<Cell> cells;      // in the order of their columns, which are attribute numbers
    Bitmapset *given = nullptr; // the same numbers
    IndexKey key = {};

    // The column must be given.
    NullableDatum operator[](int number) const {
        const Cell &cell = *std::ranges::lower_bound(cells, number, {}, &Cell::column);
        return {cell.value, cell.is_null};
    }
};

enum class Returning { id, row };

class KeyedRows {
public:
    // With an invalid index, it takes the table's only guard or unique key.
    static KeyedRows &open(Oid table, Oid index, IdAsKey id_as_key);
    KeyedRows(Dependencies &dependencies, Oid table, Oid index, IdAsKey id_as_key);

    const KeyedTable &table() const { return *table_; }
    const RowIdentity &identity() const { return identity_; }
    // Those from which the key is made.
    std::span<const AttrNumber> key_columns() const { return key_columns_; }

    // The key is a value for each column that the index's key is made from.
    WantedRow read_key(const Argument &key) const;
    WantedRow read_object(Jsonb *object, const Position &position) const;

    // Raises unless the caller may read the key, and the id or the whole row.
    void require_select(Returning returning) const;

    struct Found {
        Row row;
        Place place;
        bool is_detaching;
        bool is_superseded; // above READ COMMITTED: updated or deleted since the snapshot

        bool passes(const RowExpression &condition) const {
            return condition.is_true(row.values.data(), row.nulls.data(), place.partition);
        }
    };
    // The rows with the key in the active snapshot, the oldest first, whatever row security says.
    // Their partitions stay locked in that mode.
    Vector<Found> find(IndexKey key, Oid locked_index, LOCKMODE partition_lock) const;
    // Likewise, but only the row in that place, whose partition the caller keeps open.
    Vector<Found> find_at(const Place &place, IndexKey key) const;
    NullableDatum result_for(const Row &row, Returning returning) const;

    // With the caller's rights. It returns nothing for a row that a trigger drops, or whose key
    // another writer has put in the unique index first.
    InsertPlan insert_plan(const WantedRow &first, bool is_single, Returning returning) const;

    // How many look-ups in a row have missed, up to the few that make a run.
    mutable int new_keys_in_a_row = 0;

private:
    void read_index(Relation table, Relation index, bool nulls_distinct);
    void plan_inserts(Relation table, Relation index);
    WantedRow with_key(std::span<Cell> cells, const Position &position) const;
    void set_input(AttrNumber number, NullableDatum value) const;
    Found read_found(const Partition &partition, Relation relation, TupleTableSlot *slot) const;
    bool is_older(const Found &left, const Found &right) const;

    KeyedTable *table_;
    TupleDesc description_;
    RowIdentity identity_;
    InsertPlans *insert_plans_;
    const char *return_row_;
    const char *return_id_ = nullptr;
    Vector<SettableColumn> columns_;
    RowReader *row_reader_;
    KeyMaker *keys_ = nullptr;
    KeyReader *key_reader_ = nullptr;
    TupleTableSlot *scratch_row_; // for computing keys; only the inputs are ever set

    Vector<AttrNumber> key_columns_;
    // A column on which the key or the predicate depends.
    struct Input {
        AttrNumber number;
        Expression *default_value; // null if it cannot be known before the insert
    };
    Vector<Input> inputs_;
};

} // namespace advisory_ingest::keyed_rows
