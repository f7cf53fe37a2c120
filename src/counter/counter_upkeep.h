// Folding and deleting a counter's rows without blocking its writers.
#pragma once

#include "counter/counter.h"

namespace advisory_ingest {

// Folds the rows and expired holds of some products after the given one, passing over those that
// are in use. Returns the product after which to go on, if any.
std::optional<Datum> compact_some(const Counter &counter, std::optional<Datum> after);

// Returns how many of the products had a total.
int64 drop_products(const Counter &counter, const Argument &products);

} // namespace advisory_ingest
