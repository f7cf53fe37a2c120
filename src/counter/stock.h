// Taking units from a bounded counter.
//
// Every row holds zero or more units, and the product's gate, row 0, holds the initial value on top
// of its own; an absent gate holds just that. A taker
//
//   1. takes from any free row that has enough; or, if all those are busy,
//   2. waits for one of them while it holds no row of the product, and starts again; or, if no row
//      has enough or the units lie in too few rows for the traffic,
//   3. locks the gate, then all other rows, and spreads what it leaves.
//
// If the shards have too few units, expired holds count as further rows, and the steps are the
// same.
//
// It is refused only when one snapshot's total is too small. Units that an open transaction has
// taken are still in that total, so the taker waits to see whether they come back.
//
// Transactions of one call cannot deadlock. All their waits for the ledger come before their first
// row lock. Adders, sweeps and compaction never wait for a row. Those who do go through their
// products in one order, and within a product only the gate's holder waits while it holds a row.
// Locking in the order of shard numbers would not do instead, as adders insert rows of any number
// at any time.
#pragma once

#include "counter/shard_table.h"

namespace advisory_ingest {

// Whether a committed total is too small for its line. Writes nothing and waits for nobody.
bool is_any_short(ShardTable &table, std::span<const Line> lines);

// Takes all lines, which come from merge_lines, or none.
bool withdraw(ShardTable &table, std::span<const Line> lines);

// Inserts the gate if these shards lack it. False if they were out of date: then nothing is held.
bool lock_gate(ShardTable &table, Datum product, std::span<const Shard> shards);

} // namespace advisory_ingest
