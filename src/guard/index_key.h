// The keys of a B-tree index: computing them from rows, comparing and hashing them.
#pragma once

#include "engine/keys.h"

namespace advisory_ingest::guard {

// One value per key column of the index, none toasted. Empty for a row that the guard leaves alone,
// because it fails the index's predicate or has a null that counts as distinct.
using IndexKey = std::span<const NullableDatum>;

// A key as the server's functions take it.
struct KeyArrays {
    std::array<Datum, INDEX_MAX_KEYS> values;
    std::array<bool, INDEX_MAX_KEYS> nulls;

    static KeyArrays of(IndexKey key) {
        KeyArrays arrays{};
        std::ranges::transform(key, arrays.values.begin(), &NullableDatum::value);
        std::ranges::transform(key, arrays.nulls.begin(), &NullableDatum::isnull);
        return arrays;
    }
};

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

// An index's key columns and predicate, over the rows of its table or of a partition. A generated
// column stands as its expression, because a row that is not yet stored has no value for it.
struct KeyExpressions {
    List *columns;
    List *predicate;
    // A generated column calls a user's function. A statement that is running when that is replaced
    // may go on with either version.
    bool may_differ_from_stored = false;

    static KeyExpressions of(Relation index, Relation table, Relation partition);
    // For rows that are stored: generated columns are read, not computed.
    static KeyExpressions as_stored(Relation index, Relation table, Relation partition);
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
        ExprState *value;
        bool is_varlena;
    };
    std::span<Column> columns_;
    ExprState *predicate_;
    ExprContext *context_;
    bool nulls_distinct_;
};

} // namespace advisory_ingest::guard
