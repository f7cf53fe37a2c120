// The table into which a stream's rows go.
#pragma once

#include "keys/conversion.h"
#include "keys/keys.h"
#include "server/insertion.h"

namespace advisory_ingest {

struct TargetColumn {
    const char *name;
    AttrNumber number;
    ColumnType type;
    Oid collation;
    Conversion *conversion;
};

// One column's value in a row that is to be inserted.
struct Cell {
    Datum value;
    uint16 column; // among the target's columns()
    bool is_null;
};

// A row has cells only for the columns that were sent, as a table can have many more.
struct Rows {
    struct Extent {
        size_t begin;
        size_t end;
    };
    Vector<Cell> cells;
    std::span<Extent> extents;

    std::span<const Cell> operator[](size_t row) const {
        return {cells.begin() + extents[row].begin, cells.begin() + extents[row].end};
    }
};

class Target {
public:
    struct Settings {
        Oid table; // locked
        std::span<const char *const> key;
        const char *payload;                                // or null
        std::optional<std::span<const char *const>> others; // that callers may set; by default all
    };
    explicit Target(const Settings &settings);

    Oid table() const { return table_; }
    Oid schema() const { return schema_; }
    // Those that callers may set: the key, then the payload if there is one, then the others.
    std::span<const TargetColumn> columns() const { return columns_; }
    std::span<const TargetColumn> key() const { return columns().first(key_width_); }
    const TargetColumn *payload() const { return has_payload_ ? &columns_[key_width_] : nullptr; }
    // The columns of a unique index that includes the whole key; empty if there is none.
    std::span<const AttrNumber> arbiter() const { return arbiter_; }

    // Inserts the chosen rows in that order, in one statement, with the caller's rights. A column
    // with no cell takes its default. Returns, for each, whether it went in: the target's own
    // unique index can still hold a key that the stream has forgotten.
    std::span<bool> insert(const Rows &rows, std::span<const uint32> chosen, Keys keys,
                           KeyShape shape) const;

private:
    void add_column(Relation table, const char *name);

    const char *skip_conflicts_clause() const;
    Bitmapset *columns_sent(const Rows &rows, std::span<const uint32> chosen) const;
    Insertion gather(const InsertForm &form, const Rows &rows,
                     std::span<const uint32> chosen) const;

    Oid table_;
    Oid schema_;
    size_t key_width_;
    bool has_payload_;
    Vector<TargetColumn> columns_;
    std::span<AttrNumber> arbiter_;
    const char *skip_conflicts_ = nullptr; // if there is an arbiter
    InsertPlans *plans_;
};

} // namespace advisory_ingest
