// Spreading occasional work over calls.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

inline size_t random_below(size_t end) {
    return pg_prng_uint64_range(&pg_global_prng_state, 0, end - 1);
}

// Rounds up or down at random, so that small amounts add up without a shared counter.
inline size_t divide_at_random(size_t amount, size_t unit) {
    return (amount + random_below(unit)) / unit;
}

} // namespace advisory_ingest
