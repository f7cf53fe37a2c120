// Deleting the log rows that are past their ledger's memory.
//
// An expired row can count again: "remember" can be lengthened, and the clock can go back. So a row
// that overrides an earlier one, as a release does its take, is deleted only after that one. A
// key of only the first columns, a dropped product, overrides all keys that begin so. Those cannot
// be looked up, so it stays until no whole key at all is older, and is known until then.
#pragma once

#include "catalog/ledger_definition.h"
#include "ledger/probe.h"

namespace advisory_ingest {

// How long a key stays known.
class Retention {
public:
    // A day is 24 hours, whatever the session's time zone. A month is 31 days and a year 366, so
    // that neither ends before the calendar's. Null is for ever.
    static Retention from(NullableDatum interval);
    static Retention of(const LedgerDefinition &definition) {
        Retention retention = from(definition.value("remember", INTERVALOID));
        retention.has_deadlines_ = !definition.is_stream();
        return retention;
    }

    bool is_forever() const { return !microseconds_; }
    // Rows claimed before this have expired.
    TimestampTz cutoff(TimestampTz now) const {
        return microseconds_ ? now - *microseconds_ : DT_NOBEGIN;
    }
    // The time that is compared with the cutoff. A counter's negative mark is a deadline, negated,
    // and its key's memory starts only then.
    TimestampTz start(TimestampTz claimed_at, std::optional<int64> mark) const {
        return has_deadlines_ && mark.value_or(0) < 0
                   ? std::max(claimed_at, -std::max(mark.value_or(0), -PG_INT64_MAX))
                   : claimed_at;
    }

private:
    std::optional<int64> microseconds_;
    bool has_deadlines_ = false;
};

// An expired row that has to wait for an earlier row of one of its keys.
struct PostponedRow {
    TimestampTz claimed_at;
    ItemPointerData address;
    bool has_whole_keys;
};

struct Sweep {
    LedgerIndex &index; // complete
    Retention retention;
    TimestampTz cutoff;
    IfBusy if_busy = IfBusy::skip;
    Vector<PostponedRow> *postponed = nullptr; // collects them, if it is given

    // Deletes the block's expired rows. Tells whether there were any.
    bool clear_block(BlockNumber block) const;
    void clear_row(ItemPointerData address) const;
    // A writer's share of the clean-up, after it added about that many bytes to the log.
    void after_writing(size_t bytes_written) const;

    // One step of a pass over the log, which all connections share.
    static constexpr BlockNumber blocks_per_search = 64;
    void search_for_oldest() const;

private:
    bool step(BlockNumber blocks) const;
    bool overrides_earlier_row(LogReader &row) const;
    bool delete_if_expired(LogReader &row, ItemPointerData address, LogReader::State state) const;
};

} // namespace advisory_ingest
