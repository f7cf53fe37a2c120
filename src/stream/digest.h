// The 64-bit digests by which a stream tells a redelivery from another event under the same key.
//
// They are stored in the key log, so what they are made of can never change.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Equal for values that are equal as jsonb, whatever the order of fields or the spelling of
// numbers.
int64 digest_of_jsonb(Datum jsonb);
int64 digest_of_text(Datum value);
inline constexpr int64 digest_of_null = 0;

} // namespace advisory_ingest
