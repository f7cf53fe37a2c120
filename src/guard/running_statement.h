// What a row trigger needs to know of its statement before it drops a row.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest::guard {

class RunningStatement {
public:
    RunningStatement(const TriggerData &event, const FmgrInfo &call, Oid guarded);

    // False for an upsert or a MERGE that could update a row instead, for an UPDATE that is moving
    // one, and for a statement that could go on to delete the row that has the key.
    bool only_inserts() const { return only_inserts_; }
    // Raises what the table's policies would raise for the row. Otherwise a row that they forbid
    // would fail only when its key is new, and so tell which keys exist.
    void check_policies(TupleTableSlot *row) const;

private:
    // Both are null for COPY, which only inserts, and refuses a table whose policies apply.
    EState *state_;
    ResultRelInfo *result_;
    bool only_inserts_;
};

} // namespace advisory_ingest::guard
