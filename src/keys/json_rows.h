// A batch of JSON objects, in each of the forms in which drivers send one.
#pragma once

#include "keys/arguments.h"
#include "keys/conversion.h"

namespace advisory_ingest {

// The objects of the "rows" argument, as jsonb or as text. With keep_broken, an array that jsonb
// cannot hold is cut into texts, so that each object can fail by itself.
Argument split_rows(const Argument &rows, Conversion &to_jsonb, bool keep_broken);

} // namespace advisory_ingest
