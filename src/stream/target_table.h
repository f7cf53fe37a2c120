// The table into which a stream's rows go.
#pragma once

#include "engine/conversion.h"
#include "engine/keys.h"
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
    enum class Kind : uint8 { absent, null, value };
    Datum value;
    Kind kind;
};

// Rows with a cell for each of a target's first columns.
struct Rows {
    std::span<Cell> cells;
    size_t width;

    std::span<Cell> operator[](size_t row) const { return cells.subspan(row * width, width); }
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
    // Those that callers may set: the key, then the payload if there is one, then the others.
    std::span<const TargetColumn> columns() const { return columns_; }
    std::span<const TargetColumn> key() const { return columns().first(key_width_); }
    const TargetColumn *payload() const { return has_payload_ ? &columns_[key_width_] : nullptr; }
    // The columns of a unique index that includes the whole key; empty if there is none.
    std::span<const AttrNumber> arbiter() const { return arbiter_; }

    // Inserts the chosen rows in that order, in one statement, with the caller's rights. An absent
    // cell takes its column's default. Returns, for each, whether it went in: the target's own
    // unique index can still hold a key that the stream has forgotten.
    std::span<bool> insert(Rows rows, std::span<const uint32> chosen, Keys keys,
                           KeyShape shape) const;

private:
    void add_column(Relation table, const char *name);

    const char *skip_conflicts_clause() const;
    Insertion gather(const InsertForm &form, Rows rows, std::span<const uint32> chosen) const;

    Oid table_;
    size_t key_width_;
    bool has_payload_;
    Vector<TargetColumn> columns_;
    std::span<AttrNumber> arbiter_;
    const char *skip_conflicts_ = nullptr; // if there is an arbiter
    InsertPlans *plans_;
};

} // namespace advisory_ingest
