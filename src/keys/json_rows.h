// A batch of JSON objects, in each of the forms in which drivers and files have one.
#pragma once

#include "keys/arguments.h"

namespace advisory_ingest {

// The objects of the "rows" argument: as jsonb, or still to be parsed. An array whose parsing
// raises an error that passes is_fault_of_one is cut into texts, so that each object can fail by
// itself.
Argument split_rows(const Argument &rows, bool (*is_fault_of_one)(int sqlstate) = nullptr);

// Raises unless that element is a JSON object.
Jsonb *object_at(const Argument &objects, size_t index);

// Without a byte order mark and the white space around it.
std::string_view trimmed_json(std::string_view text);
std::string_view without_byte_order_mark(std::string_view text, int encoding);

} // namespace advisory_ingest
