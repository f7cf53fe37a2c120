// Inserting the rows that get-or-create does not find, with the caller's rights.
#pragma once

#include "guard/index_key.h"
#include "server/statement.h"

namespace advisory_ingest::guard {

// A row of the target table, with a value for each of its columns, dropped ones included.
struct Row {
    std::span<Datum> values;
    std::span<bool> nulls;

    static Row of_nulls(TupleDesc description);
};

// A row that a caller asks for. The columns that are not given take their defaults.
struct WantedRow {
    Row row;
    Bitmapset *given = nullptr; // attribute numbers
    IndexKey key = {};
};

enum class Returning { id, row };

// The expression that yields it from the table "target".
const char *result_expression(TupleDesc description, AttrNumber id, Returning returning);
// A copy of what the last statement returned, if it returned a row.
std::optional<NullableDatum> statement_result();

class RowWriter {
public:
    RowWriter(Relation table, Relation index, AttrNumber id);

    // Nothing if another writer got into the unique index first, or a trigger dropped the row.
    std::optional<NullableDatum> insert(const WantedRow &wanted, Returning returning);

private:
    struct Plan {
        const Bitmapset *columns;
        Returning returning;
        Statement *statement;
    };
    Statement *statement_for(const Bitmapset *columns, Returning returning);
    Statement *make_statement(const Bitmapset *columns, Returning returning) const;

    MemoryContext context_ = CurrentMemoryContext;
    TupleDesc description_;
    const char *table_;
    const char *on_conflict_;
    AttrNumber id_;
    Vector<Plan> plans_;
};

} // namespace advisory_ingest::guard
