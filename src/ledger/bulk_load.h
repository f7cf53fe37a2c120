// Appending many rows to a key log that others are writing.
//
// The rows get their entries together, as a run of their own. Until then no probe meets them, so a
// writer can claim one of their keys, which is then logged twice. In return, writers wait for them
// only from finish() to the commit.
#pragma once

#include "ledger/key_log.h"
#include "ledger/ledger_index.h"

namespace advisory_ingest {

class BulkLoad {
public:
    // The index is complete.
    explicit BulkLoad(LedgerIndex &index);

    void add(HeapTuple row);
    // Whether the entries have used up maintenance_work_mem, or the rows are many for a
    // transaction.
    bool is_full() const;
    // Must come before the commit. More rows can follow.
    void finish();

private:
    void add_as_run();

    LedgerIndex &index_;
    LogReader reader_;
    Vector<Entry> entries_;
    RowBounds bounds_;
    size_t bytes_ = 0;
    MemoryContext scratch_ = create_scratch_context();
};

} // namespace advisory_ingest
