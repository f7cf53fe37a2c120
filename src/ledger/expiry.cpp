#include "ledger/expiry.h"

namespace advisory_ingest {

Retention Retention::from(NullableDatum interval) {
    Retention retention;
    if (interval.isnull)
        return retention;
    const Interval &span = *DatumGetIntervalP(interval.value);
    constexpr int64 longest_year = 366;
    constexpr int64 longest_month = 31;
    const int64 days = span.month / MONTHS_PER_YEAR * longest_year +
                       span.month % MONTHS_PER_YEAR * longest_month + span.day;
    int64 microseconds = 0;
    if (!pg_mul_s64_overflow(days, USECS_PER_DAY, &microseconds) &&
        !pg_add_s64_overflow(microseconds, span.time, &microseconds))
        retention.microseconds_ = microseconds;
    return retention;
}

bool delete_expired_rows(Relation log, KeyShape shape, BlockNumber block, TimestampTz cutoff,
                         IfBusy if_busy) {
    CHECK_FOR_INTERRUPTS();
    bool deleted = false;
    LogReader reader(log, shape);
    reader.visit_block(block, [&](ItemPointerData row, LogReader::State state) {
        if (state != LogReader::State::committed || reader.claimed_at() >= cutoff)
            return;
        // No snapshot is involved, so another's deletion is no serialization failure.
        TM_FailureData failure;
        deleted |= heap_delete(log, &row, GetCurrentCommandId(true), InvalidSnapshot,
                               if_busy == IfBusy::wait, &failure, false) == TM_Ok;
    });
    reader.release();
    return deleted;
}

// An index on the time would cost WAL for every claim. Instead a hand goes round the log, four
// times as fast as the log is written, so expired rows make up no more than about a quarter of it.
// Where it finds some it goes on a little, since their neighbours are of the same age.
void sweep_after_writing(Relation log, KeyShape shape, const HashIndex &index, TimestampTz cutoff,
                         size_t bytes_written) {
    constexpr size_t bytes_per_step = BLCKSZ / 4;
    constexpr size_t max_extra_steps = 4;

    // Rounding at random spares small calls a shared counter.
    size_t steps =
        (bytes_written + pg_prng_uint64_range(&pg_global_prng_state, 0, bytes_per_step - 1)) /
        bytes_per_step;
    if (steps == 0)
        return;
    const BlockNumber blocks = RelationGetNumberOfBlocks(log);
    const size_t max_steps = std::min<size_t>(blocks, steps + max_extra_steps);
    for (size_t step = 0; step < std::min(steps, max_steps); step++) {
        BlockNumber block = 0;
        index.pages().change_meta([&](MetaPage &meta) {
            block = meta.sweep_block < blocks ? meta.sweep_block : 0;
            meta.sweep_block = block + 1;
        });
        if (delete_expired_rows(log, shape, block, cutoff, IfBusy::skip))
            steps++;
    }
}

} // namespace advisory_ingest
