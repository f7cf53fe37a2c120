// What get-or-create knows about a table: the index that defines its keys, and its id.
#pragma once

#include "keyed_rows/index_choice.h"
#include "keyed_rows/row_writer.h"
#include "keys/key_reader.h"
#include "probe/keyed_table.h"

namespace advisory_ingest::keyed_rows {

class RowFinder {
public:
    // With an invalid index, it takes the table's only guard or unique key.
    static RowFinder &open(Oid table, Oid index);
    RowFinder(Dependencies &dependencies, Oid table, Oid index);

    const KeyedTable &table() const { return *table_; }
    const RowIdentity &identity() const { return identity_; }
    RowWriter &writer() const { return *writer_; }

    // The key is a value for each column that the index's key is made from.
    WantedRow read_key(const Argument &key) const;
    WantedRow read_object(JsonbValue &object, const Position &position) const;

    // Raises unless the caller may read the key, and the id or the whole row.
    void require_select(Returning returning) const;

    struct Found {
        Row row;
        Oid partition;
        ItemPointerData position;
        bool is_detaching;
    };
    // The rows with the key in the active snapshot, the oldest first, whatever row security says.
    Vector<Found> find(IndexKey key) const;
    NullableDatum result_for(const Row &row, Returning returning) const;

    bool last_key_was_new = false;

private:
    void read_index(Relation table, Relation index, bool nulls_distinct);
    void compute_key(WantedRow &wanted, const Position &position) const;
    bool is_older(const Found &left, const Found &right) const;

    KeyedTable *table_;
    TupleDesc description_;
    RowIdentity identity_;
    RowWriter *writer_;
    Expression *object_to_row_;
    KeyMaker *keys_ = nullptr;
    KeyReader *key_reader_ = nullptr;
    TupleTableSlot *scratch_row_;

    Vector<AttrNumber> key_columns_;
    // A column on which the key or the predicate depends.
    struct Input {
        AttrNumber number;
        Expression *default_value; // null if it cannot be known before the insert
    };
    Vector<Input> inputs_;
};

} // namespace advisory_ingest::keyed_rows
