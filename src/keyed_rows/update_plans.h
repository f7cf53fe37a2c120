// The statements that update rows by their places, with the caller's rights:
//
//   UPDATE table AS target SET column = input.v1, ... FROM input_rows AS input
//   WHERE target.ctid = input.position AND target.tableoid = input.partition AND in_scope
//   RETURNING ROW(target.*), input.ordinal, target.tableoid, target.ctid
//
// They name the table and not the partition, so that its grants, policies and statement triggers
// apply, and rows can move. But the planner prunes nothing by tableoid. So each statement is for
// one scope, as a rule a partition, and in_scope is that scope's partition constraint. No other is
// then locked or opened, unless a row moves there.
//
// The planner makes nothing of a hash partition's constraint. There the scope is the parent, and
// the statement also compares the partition key with the row's, by which the executor prunes.
#pragma once

#include "probe/keyed_table.h"
#include "server/statement.h"

namespace advisory_ingest::keyed_rows {

// What decides a statement's text. Columns are attribute numbers of the table.
struct UpdateForm {
    Oid scope;
    const Bitmapset *assigned;
    const Bitmapset *compared;

    int compare(const UpdateForm &other) const;
};

struct UpdatePlan {
    static constexpr const char *input_name = "input_rows";

    UpdateForm form;
    // Ordinal, partition and position, then the assigned columns, then the compared ones.
    TupleDesc input;
    Statement *statement;
};

class UpdatePlans {
public:
    static UpdatePlans &of(Oid table);

    // A partition's scope, and the columns to compare wherever they are not null.
    static std::pair<Oid, const Bitmapset *> scope_of(const KeyedTable &keyed, Oid partition);

    // The result may last only as long as the current memory context.
    UpdatePlan plan_for(Relation table, const UpdateForm &form);

private:
    Vector<UpdatePlan> plans_;
    MemoryContext context_ = CurrentMemoryContext;
};

} // namespace advisory_ingest::keyed_rows
