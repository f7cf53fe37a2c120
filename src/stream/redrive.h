// Sending a stream's rejects again, each in the way in which it first came.
#pragma once

#include "stream/stream.h"

namespace advisory_ingest {

struct Redriven {
    int64 accepted = 0;
    int64 duplicates = 0;
    int64 rejected = 0;
};

// In the order of their rejection. Deletes the rows of those that pass, and gives the others their
// present error. Leaves those that it is not safe to send, with a warning. The caller has the
// rights of the stream's owner.
Redriven redrive(Datum name);

} // namespace advisory_ingest
