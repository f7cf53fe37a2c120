// Taking a call's inputs into a stream: claim the keys, then insert the rows of the new ones.
#pragma once

#include "stream/events.h"

namespace advisory_ingest {

// One for each input.
struct Answers {
    std::span<bool> accepted;
    std::span<bool> rejected;
};

Answers ingest(const Stream &stream, const Inputs &inputs);

} // namespace advisory_ingest
