// The table into which a stream's rows go.
#pragma once

#include "catalog/ledger_definition.h"
#include "server/insertion.h"
#include "stream/inputs.h"
#include "stream/pending_keys.h"

namespace advisory_ingest {

class Target {
public:
    // The table is locked. The dependencies include it, and last as long as this does.
    Target(const LedgerDefinition &stream, const Dependencies &dependencies);

    Oid table() const { return table_; }
    Oid schema() const { return schema_; }
    // Those that callers may set: the key, then the payload if there is one, then the others.
    std::span<const SettableColumn> columns() const { return columns_; }
    std::span<const SettableColumn> key() const { return columns().first(key_width_); }
    const SettableColumn *payload() const { return has_payload_ ? &columns_[key_width_] : nullptr; }
    const RowReader &row_reader() const { return *row_reader_; }
    // The columns of a unique index that includes the whole key; empty if there is none.
    std::span<const AttrNumber> arbiter() const { return arbiter_; }
    // On INSERT, at the table or at any partition. Foreign keys count as triggers.
    bool has_row_trigger(int16 timing) const;

    // Inserts the keys' rows in their order, in one statement, with the caller's rights. A column
    // with no cell takes its default. Returns, for each, whether it went in: the target's own
    // unique index can still hold a key that the stream has forgotten.
    std::span<bool> insert(const Rows &rows, PendingKeys &keys, Progress *progress) const;

private:
    void add_column(Relation table, const char *name);

    bool has_arbiter_now() const;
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
