// Increments, takes and releases: each is claimed in the ledger, and then applied to the shards.
//
// The ledger's key is (product, request id). A bounded counter adds a third column that tells a
// restock from a take. A take's mark is the number of units that it holds, and a release sets it to
// zero, also if it comes first.
#pragma once

#include "counter/counter.h"

namespace advisory_ingest {

enum class TakeAnswer { taken, already_taken, released, refused };

// Without amounts, each is 1. One answer for each product.
std::span<bool> increment(const Counter &counter, const Argument &products,
                          const Argument &request_ids, const std::optional<Argument> &amounts);

TakeAnswer take(const Counter &counter, const Argument &products, const Argument &request_id,
                const std::optional<Argument> &amounts);

// Returns the units given back.
int64 release(const Counter &counter, const Argument &product, const Argument &request_id);

} // namespace advisory_ingest
