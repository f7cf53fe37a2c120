// Taking a call's inputs into a stream: claim the keys, then insert the rows of the new ones.
#pragma once

#include "stream/batch.h"

namespace advisory_ingest {

Answers ingest(const Stream &stream, const Inputs &inputs);

} // namespace advisory_ingest
