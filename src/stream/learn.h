// Giving a new stream the keys of the rows that its target already holds.
#pragma once

#include "stream/stream.h"

namespace advisory_ingest {

void learn_target_keys(const Stream &stream);

} // namespace advisory_ingest
