// The life of a take: it is made, perhaps as a hold that is then confirmed, and perhaps released.
//
// Each call first goes through its keys in the ledger, and writes those that it means to change.
// That is where it waits for other calls about the same request. Only then does it lock rows, in
// the order of the products. If the rows show another outcome, it corrects its keys.
#pragma once

#include "counter/counter.h"

namespace advisory_ingest {

enum class TakeAnswer { taken, already_taken, released, refused, expired, confirmed, unknown };

// The lines come from merge_lines, and each has a key.
struct Cart {
    const Counter &counter;
    Ledger &ledger;
    std::span<const Line> lines;
    Keys keys;
};

// With a deadline, it is a hold.
TakeAnswer take_cart(const Cart &cart, std::optional<TimestampTz> deadline);
// The lines' amounts do not matter to these two.
TakeAnswer confirm_cart(const Cart &cart);
// For a cart of one line. Returns the units given back.
int64 release_line(const Cart &cart, int64 keep);

} // namespace advisory_ingest
