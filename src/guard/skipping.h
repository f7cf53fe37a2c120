// When a 'skip' guard may drop a row whose key is taken: only if nothing but a repeat is lost, and
// the writer learns no more than an error would have told.
#pragma once

#include "probe/keyed_table.h"
#include "server/restore.h"
#include "server/row_security.h"

namespace advisory_ingest::guard {

// Call when the transaction detaches or drops a partition of the guarded table.
void note_partition_leaving(Oid table);

// Why the rows that now come to the table may be stored rows on the move; null if they cannot.
const char *obstacle_to_skipping(const GuardDefinition &guard, const KeyedTable &table);

// Drops the rows of one statement and partition. Must be created in the statement's memory context.
//
// A row trigger cannot tell an insert from an upsert, nor know what else its statement does. So a
// statement that has dropped a row is looked at when it ends, and refused if it could also update
// or delete.
class Skipper {
public:
    Skipper(const GuardDefinition &guard, const KeyedTable &table, Relation partition);

    // Raises if the row breaks a constraint, as ON CONFLICT DO NOTHING would. False if there is an
    // obstacle, or if the writer could not have inserted the row, which the server then says.
    bool try_skip(TupleTableSlot *row);

private:
    static void check_statement(QueryDesc *query);

    MemoryContext statement_ = CurrentMemoryContext;
    GuardDefinition guard_;
    bool has_obstacle_;
    bool has_skipped_ = false;
    EState *executor_ = CreateExecutorState();
    ResultRelInfo *partition_;
    TupleTableSlot *generated_ = nullptr; // for the row with its generated columns
    RowExpression *policy_ = nullptr;
};

} // namespace advisory_ingest::guard
