// Telling the takes that came before a drop_products from those that came after it.
//
// A drop puts a bounded counter's product back to its initial units, so the release of an earlier
// take has nothing to give back. The drop records the product alone as a key in the ledger, with a
// random mark. A take that finds such a key copies the mark into a second key of its own, and its
// release pays only if the two still agree. A drop is known for as long as its row is in the
// log, which outlasts the takes before it. So whatever prolongs the memory of a take, a partial
// release or a confirmation, writes the second key again.
//
// A take looks while it holds its rows, which a drop has to wait for. A restock or a release could
// add a row that a running drop does not see, so those and drops exclude each other. An open hold
// needs none of this: the drop deletes its row.
#pragma once

#include "counter/shard_table.h"

namespace advisory_ingest {

// Both last until the transaction ends, and do nothing for an unbounded counter.
void hold_off_drops(const Counter &counter);
void hold_off_deposits(const Counter &counter);

// Each once the rows have been written. The products are distinct.
void note_drops(const Counter &counter, std::span<Datum> products);
void note_takes(Ledger &ledger, Keys takes);

// Whether the product of that one take has been dropped since it was taken.
bool was_dropped_since(ShardTable &table, Ledger &ledger, Keys take);

} // namespace advisory_ingest
