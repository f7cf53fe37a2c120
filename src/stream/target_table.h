// The table into which a stream's rows go.
#pragma once

#include "keys/keys.h"
#include "server/cache.h"
#include "server/insertion.h"
#include "stream/inputs.h"

namespace advisory_ingest {

class Target {
public:
    struct Settings {
        Oid table; // locked
        std::span<const char *const> key;
        const char *payload;                                // or null
        std::optional<std::span<const char *const>> others; // that callers may set; by default all
        std::span<const FieldPath> paths;                   // whose columns they may set too
        bool ignores_unknown;
    };
    // The dependencies include the table, and last as long as this does.
    Target(const Settings &settings, const Dependencies &dependencies);

    Oid table() const { return table_; }
    Oid schema() const { return schema_; }
    // Those that callers may set: the key, then the payload if there is one, then the others.
    std::span<const SettableColumn> columns() const { return columns_; }
    std::span<const SettableColumn> key() const { return columns().first(key_width_); }
    const SettableColumn *payload() const { return has_payload_ ? &columns_[key_width_] : nullptr; }
    const RowReader &row_reader() const { return *row_reader_; }
    // The columns of a unique index that includes the whole key; empty if there is none.
    std::span<const AttrNumber> arbiter() const { return arbiter_; }

    // Inserts the chosen rows in that order, in one statement, with the caller's rights. A column
    // with no cell takes its default. Returns, for each, whether it went in: the target's own
    // unique index can still hold a key that the stream has forgotten.
    std::span<bool> insert(const Rows &rows, std::span<const uint32> chosen, Keys keys,
                           KeyShape shape, Progress *progress) const;

private:
    void add_column(Relation table, const char *name);

    bool has_arbiter_now() const;
    const char *skip_conflicts_clause() const;
    Bitmapset *columns_sent(const Rows &rows, std::span<const uint32> chosen) const;
    Insertion gather(const InsertForm &form, const Rows &rows,
                     std::span<const uint32> chosen) const;

    const Dependencies &dependencies_;
    Oid table_;
    Oid schema_;
    size_t key_width_;
    bool has_payload_;
    Vector<SettableColumn> columns_;
    std::span<AttrNumber> arbiter_;
    const char *skip_conflicts_ = nullptr; // if there is an arbiter
    InsertPlans *plans_;
    RowReader *row_reader_;
    bool has_rules_;
};

} // namespace advisory_ingest
