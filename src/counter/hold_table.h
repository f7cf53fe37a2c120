// Reading and writing the rows (product, expires_at, id, request_id, amount, asked) of a bounded
// counter's holds. The first three are the primary key; the id is random, as a request id need not
// be sortable or short. Rows are never updated.
#pragma once

#include "counter/direct_table.h"

namespace advisory_ingest {

struct Hold : RowVersion {
    int64 amount;
    int64 asked; // more than the amount after a partial release
};

class HoldTable : public DirectTable {
public:
    HoldTable(const Counter &counter, LOCKMODE mode, const Snapshot &latest);
    using DirectTable::close;

    // As a query with that snapshot would see it.
    Total expired_units(Datum product, Snapshot snapshot);
    // Of all its holds, with those of open transactions.
    Total possible_units(Datum product);

    // These use the snapshot of ShardTable::look_again(). The key is that of a take.
    std::optional<Hold> find(Key key, TimestampTz deadline);
    // Goes on while visit returns true. The latest come first, since the entries of those that have
    // gone lie behind them until a vacuum.
    void visit_due(Datum product, TimestampTz time, FunctionRef<bool(const Hold &)> visit);

    void insert(Key key, TimestampTz deadline, int64 amount, int64 asked);

private:
    enum Column : AttrNumber { request_column = 4, amount_column, asked_column };

    Hold current_hold() const;
    Filter due_by(Datum product, TimestampTz time) const;
};

// Waits for no lock and keeps none. Nothing while the table is locked or unusable.
std::optional<int64> count_open_holds(const LedgerDefinition &counter);

} // namespace advisory_ingest
