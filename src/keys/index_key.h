// The keys of a B-tree index: computing them from rows, comparing and hashing them.
#pragma once

#include "keys/keys.h"

namespace advisory_ingest {

// One value per key column of the index, none toasted. Empty for a row that has no key,
// because it fails the index's predicate or has a null that counts as distinct.
using IndexKey = std::span<const NullableDatum>;

// Equality and order as the index's operator classes and collations define them.
class KeyRules {
public:
    explicit KeyRules(Relation index);

    int compare(IndexKey left, IndexKey right) const;
    bool same(IndexKey left, IndexKey right) const {
        return left.size() == right.size() && compare(left, right) == 0;
    }
    // Equal keys have equal hashes.
    uint64 hash(IndexKey key, uint64 seed) const;
    // Nothing unless every column is hashed, and lies in the index as it does in a row.
    std::optional<KeyShape> shape() const;
    std::span<ScanKeyData> scan_keys(IndexKey key) const;

private:
    struct Column {
        Oid collation;
        FmgrInfo order;
        FmgrInfo equal;
        std::optional<KeyColumn> hashing; // none if no hash is known to agree with equal
        int16 stored_length;
    };
    std::span<Column> columns_;
};

// An expression column of a row of pg_index; null if it is null.
Node *stored_tree(HeapTuple index_row, AttrNumber column);

// An index's key columns and predicate, over the rows of its own table.
struct KeyExpressions {
    List *columns;
    List *predicate;
    // A generated column calls a user's function. A statement that is running when that is replaced
    // may go on with either version.
    bool may_differ_from_stored = false;

    // What the executor evaluates for the index. A connection can have a function inlined there
    // that has been replaced since, so they must not be kept beyond a statement.
    static KeyExpressions as_executed(Relation index, Relation table);
    // As the user wrote them. Runs no function.
    static KeyExpressions as_defined(Relation index, Relation table);

    // For a cached object to keep.
    KeyExpressions planned() const;
    // For a row that is not yet stored, and so has no values for its generated columns.
    KeyExpressions before_storing(Relation table) const;
    // In the order of their mention. 0 stands for the whole row.
    Vector<AttrNumber> columns_read() const;
};

// Computes keys. Lasts as long as the memory context in which it was made.
class KeyMaker {
public:
    KeyMaker(const KeyExpressions &expressions, bool nulls_distinct);

    bool passes_predicate(TupleTableSlot *row) const;
    // The key is allocated in the current context, and may point into the row.
    IndexKey key_of(TupleTableSlot *row) const;

private:
    struct Column {
        AttrNumber number; // of a plain column
        ExprState *value;  // of an expression
        bool is_varlena;
    };
    std::span<Column> columns_;
    ExprState *predicate_;
    ExprContext *context_ = nullptr;
    bool nulls_distinct_;
};

} // namespace advisory_ingest
