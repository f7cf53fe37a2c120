// Adding to totals without ever waiting.
//
// A transaction owns a shard number, by an advisory lock that it keeps to its end, and adds to the
// rows of that number. It takes the one that its connection had last, or the next free one, going
// past the counter's "shards" if all are taken. So no two adders meet on a row, whatever the order
// of their products. If a taker or a compaction holds the row, or it changed after the
// transaction's snapshot, the adder passes on to another number.
//
// Overflow is checked after the write and against uncommitted rows too, so of two transactions that
// would overflow a total only together, at least one sees the other.
#pragma once

#include "counter/shard_table.h"

namespace advisory_ingest {

// The products are distinct.
void deposit(ShardTable &table, std::span<const Line> lines);
// For units that are on their way back in any case, and so are not checked for overflow.
void return_units(ShardTable &table, const Line &line);

} // namespace advisory_ingest
