// A queue of rows in a temporary file that outlasts commits.
//
// A tuplestore would have to write its buffer before it could close the file, and so would keep it
// on a full disk.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

class RowFile {
public:
    void write(const HeapTupleData &row);
    bool is_exhausted() const { return read_ == written_; }
    // One piece of the current context's memory.
    HeapTuple read();
    // Must be called after an error too, and raises none.
    void close() const;

private:
    void write(void *data, uint32 size);
    void read(void *data, uint32 size);

    File file_ = 0;
    off_t written_ = 0;
    off_t read_ = 0;
};

} // namespace advisory_ingest
