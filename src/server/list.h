// The server's lists as ranges.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// The list must not change while the result is in use.
inline std::span<const ListCell> cells(const List *list) {
    return {list_head(list), static_cast<size_t>(list_length(list))};
}

} // namespace advisory_ingest
