// What a bounded counter's ledger knows of a take.
//
//   The take's mark   Means
//   positive          it has that many units, as it asked
//   0                 released, before or after it came
//   -1                partly released: the keys of kind "asked" and "kept" have the amounts
//   -2                it has not come, and will get no more than the key of kind "kept" says
//   any other         a hold: the negated deadline, which leads to its row if it still has one
//
// Only a transaction that has written a take's key writes its other keys, and so never waits for
// them. The ledger remembers a key from its deadline on (ledger/expiry.h).
#pragma once

#include "counter/counter.h"

namespace advisory_ingest {

struct TakeState {
    enum class Phase { absent, held, taken, expired, released };

    Phase phase = Phase::absent;
    int64 asked = 0;
    int64 kept = PG_INT64_MAX;
    TimestampTz deadline = 0; // of one that is held or has expired

    // It shows every hold as held, and without its amounts, which are in its row.
    static TakeState read(Ledger &ledger, Key key, const KeyStatus &status);

    bool is_hold() const { return phase == Phase::held || phase == Phase::expired; }
    int64 mark() const;
    // For a key that this call has written with that mark. Adds whatever is missing.
    void store(Ledger &ledger, Key key, int64 written) const;
};

// Earlier ones would be read as other marks.
inline constexpr TimestampTz earliest_deadline = 3;

// The take's key alone, as one of that kind.
Keys key_of_kind(Key take, RequestKind kind);

} // namespace advisory_ingest
