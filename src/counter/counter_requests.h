// The calls that change a counter: each is claimed in the ledger, and then applied to the shards.
//
// The ledger's key is (product, request id). A bounded counter adds a third column that tells a
// restock from a take.
#pragma once

#include "counter/takes.h"

namespace advisory_ingest {

// Without amounts, each is 1. One answer for each product.
std::span<bool> increment(const Counter &counter, const Argument &products,
                          const Argument &request_ids, const std::optional<Argument> &amounts);

// The hold can be null.
TakeAnswer take(const Counter &counter, const Argument &products, const Argument &request_id,
                const std::optional<Argument> &amounts, const Interval *hold);

TakeAnswer confirm(const Counter &counter, const Argument &products, const Argument &request_id);

// Returns the units given back. Those to keep are zero or more.
int64 release(const Counter &counter, const Argument &product, const Argument &request_id,
              int64 keep);

} // namespace advisory_ingest
