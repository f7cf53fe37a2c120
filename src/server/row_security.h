// Applying a table's policies to a row that no statement on the table reads or writes.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

inline bool policies_apply(Oid table) {
    return check_enable_rls(table, InvalidOid, true) == RLS_ENABLED;
}

// What the policies ask of a row that the caller reads (ACL_SELECT_CHR) or inserts
// (ACL_INSERT_CHR). They must apply.
Expr *policy_condition(Relation table, char command);

// An expression over a row of the table, which may have subqueries and read virtual columns. It is
// planned for the present role, and must not be kept beyond a statement.
class RowExpression {
public:
    RowExpression(Relation table, Expr *expression);

    // Takes a value for each attribute. Subqueries read the active snapshot.
    NullableDatum evaluate(Datum *values, bool *nulls, Oid stored_in) const;
    bool is_true(Datum *values, bool *nulls, Oid stored_in) const {
        const NullableDatum result = evaluate(values, nulls, stored_in);
        return !result.isnull && DatumGetBool(result.value);
    }

private:
    TupleDesc description_;
    PlannedStmt *plan_;
};

} // namespace advisory_ingest
