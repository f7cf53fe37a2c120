// A call's keys as locks, in the order in which everybody takes them.
#pragma once

#include "keys/arguments.h"
#include "locking/locks.h"

namespace advisory_ingest {

// The lock table is cut into partitions by the low bits of a tag's hash code, each with a latch and
// lists of its own. Any one order would prevent deadlocks; this one finishes with a partition
// before it moves on, so that concurrent callers do not pull its memory from each other at every
// key.
struct KeyLock {
    uint64 place;  // in that order
    uint64 number; // the hash of namespace and key

    auto operator<=>(const KeyLock &) const = default;
    uint64 hash() const { return place; }
    LockId id() const { return LockId::of_number(LockKind::user_key, number); }
};

// Ascending and without repeats; nothing if there are more than limit. All keys are checked, but a
// million of them are neither stored nor sorted.
std::optional<std::span<KeyLock>> key_locks_of(const Argument &keys, uint64 namespace_hash,
                                               size_t limit);

} // namespace advisory_ingest
