// Holds: takes whose units come back by themselves.
//
// A hold's units leave the shards as any take's do, and lie in a row of the table of holds. From
// its deadline on readers count that row as free, so expiry is exact and nobody has to do anything
// on time. Whoever locks and deletes the row decides what becomes of the units: a confirmation
// keeps them taken, and anybody else returns them to the shards in the same transaction. So they
// are in one place in every snapshot, whatever any clock says.
//
// A hold whose row has gone unconfirmed has expired, also if the clock goes back. So a call that
// answers 'expired' first returns the row.
//
// To takers an expired hold is one more row of its product, under the rules of stock.h. They look
// for one only when the shards have too few units.
#pragma once

#include "counter/shard_table.h"

namespace advisory_ingest {

// Deletes holds that the caller has locked, and puts their units, less those kept, in the shards.
void return_holds(ShardTable &table, Datum product, std::span<const Hold> holds, int64 kept = 0);

// Returns a batch of the product's expired holds, passing over those in use. Tells whether there
// may be more.
bool sweep_holds(ShardTable &table, Datum product);

// With a sweep for so many new holds, expired ones go faster than they come. So readers have few to
// add up, even if the shards never run short.
inline constexpr size_t calls_per_sweep = 256;

} // namespace advisory_ingest
