// Deleting the log rows that are past their ledger's memory.
#pragma once

#include "hash_index/hash_index.h"
#include "ledger/key_log.h"

namespace advisory_ingest {

// How long a key stays known.
class Retention {
public:
    // A day is 24 hours, whatever the session's time zone. A month is 31 days and a year 366, so
    // that neither ends before the calendar's. Null is for ever.
    static Retention from(NullableDatum interval);

    bool is_forever() const { return !microseconds_; }
    // Rows claimed before this have expired.
    TimestampTz cutoff(TimestampTz now) const {
        return microseconds_ ? now - *microseconds_ : DT_NOBEGIN;
    }

private:
    std::optional<int64> microseconds_;
};

// What to do about a row that another transaction is deleting.
enum class IfBusy { skip, wait };

// Deletes the block's expired rows. Tells whether there were any.
bool delete_expired_rows(Relation log, KeyShape shape, BlockNumber block, TimestampTz cutoff,
                         IfBusy if_busy);

// A writer's share of the clean-up, after it added about that many bytes to the log.
void sweep_after_writing(Relation log, KeyShape shape, const HashIndex &index, TimestampTz cutoff,
                         size_t bytes_written);

} // namespace advisory_ingest
