// One statement's rows on their way through an inlet.
//
// They are gathered and sent to the stream as calls: one at the end of the statement, and one
// whenever there are too many to keep. Within a call, keys are claimed in an order that rules out
// deadlocks, so the first call is made large.
#pragma once

#include "catalog/inlet_definition.h"
#include "stream/inputs.h"

namespace advisory_ingest {

class InletWriter {
public:
    // The columns are those that the statement names, from 0. The query is its memory context.
    InletWriter(Relation inlet, const Bitmapset *columns, MemoryContext query, bool is_copy);

    void add(TupleTableSlot *row);
    // Sends what has been gathered.
    void flush();

private:
    void add_cells(TupleTableSlot *row, const Bitmapset *absent);
    Argument lines() const;

    InletDefinition definition_;
    Datum stream_;
    MemoryContext query_;
    MemoryContext memory_; // of the gathered rows
    InletRows gathered_;
    bool is_copy_;
};

} // namespace advisory_ingest
