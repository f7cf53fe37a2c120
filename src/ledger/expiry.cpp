#include "ledger/expiry.h"

#include "server/random.h"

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
    // 0.1.0 stored some intervals that come to nothing here, such as '-1 year 361 days'.
    if (!pg_mul_s64_overflow(days, USECS_PER_DAY, &microseconds) &&
        !pg_add_s64_overflow(microseconds, span.time, &microseconds) && microseconds > 0)
        retention.microseconds_ = microseconds;
    return retention;
}

// A row that this transaction has deleted still counts, as others rely on the result.
void Sweep::search_for_oldest() const {
    const MetaPage before = index.pages().read_meta();
    const BlockNumber end = before.searched_blocks + blocks_per_search;
    TimestampTz oldest = before.searched_blocks == 0 ? cutoff : before.oldest_so_far;
    LogReader reader(index.log(), index.shape());
    for (BlockNumber block = before.searched_blocks; block < end; block++)
        reader.visit_block(block, [&](ItemPointerData, LogReader::State state) {
            if (state != LogReader::State::in_doubt && reader.claimed_at() < oldest &&
                reader.key_width() == index.shape().width())
                oldest = reader.claimed_at();
        });
    reader.release();

    const bool is_complete = end >= RelationGetNumberOfBlocks(index.log());
    index.pages().change_meta([&](MetaPage &meta) {
        if (meta.searched_blocks != before.searched_blocks)
            return;
        meta.searched_blocks = is_complete ? 0 : end;
        (is_complete ? meta.none_older_than : meta.oldest_so_far) = oldest;
    });
}

// A plain claim overrides only rows that had expired or been forgotten, and may go before those.
bool Sweep::overrides_earlier_row(LogReader &row) const {
    if (!row.is_tombstone() && !row.has_marks())
        return false;
    if (row.key_width() < index.shape().width() &&
        row.claimed_at() >= index.pages().read_meta().none_older_than) {
        if (postponed == nullptr)
            search_for_oldest();
        return true;
    }
    const Probe probe = Probe::of_row(index, row);
    return std::ranges::any_of(probe.latest(), [&](const std::optional<Appearance> &appearance) {
        return appearance && appearance->oldest_claimed_at < row.claimed_at();
    });
}

bool Sweep::delete_if_expired(LogReader &row, ItemPointerData address,
                              LogReader::State state) const {
    CHECK_FOR_INTERRUPTS();
    if (state != LogReader::State::committed || row.claimed_at() >= cutoff)
        return false;
    for (size_t i = 0; row.has_marks() && i < row.key_count(); i++)
        if (retention.start(row.claimed_at(), row.mark(i)) >= cutoff)
            return false;
    if (overrides_earlier_row(row)) {
        if (postponed != nullptr)
            postponed->push_back(
                {row.claimed_at(), address, row.key_width() == index.shape().width()});
        return false;
    }
    return row.delete_row(if_busy);
}

bool Sweep::clear_block(BlockNumber block) const {
    CHECK_FOR_INTERRUPTS();
    bool deleted = false;
    LogReader reader(index.log(), index.shape());
    reader.visit_block(block, [&](ItemPointerData address, LogReader::State state) {
        deleted |= delete_if_expired(reader, address, state);
    });
    reader.release();
    return deleted;
}

void Sweep::clear_row(ItemPointerData address) const {
    LogReader reader(index.log(), index.shape());
    delete_if_expired(reader, address, reader.visit(address));
    reader.release();
}

// Neighbouring blocks are of about the same age. So the sweep tries one block of each stretch, and
// goes through the whole stretch only if that had expired rows. Tells whether it has deleted any.
bool Sweep::step(BlockNumber blocks) const {
    constexpr BlockNumber blocks_passed_per_step = 16;
    const BlockNumber stretch = std::bit_floor(std::clamp<BlockNumber>(blocks / 64, 1, 64));
    // A try can be a random read from the disk, so not every step makes one.
    const BlockNumber jump = divide_at_random(blocks_passed_per_step, stretch) > 0 ? stretch : 0;
    BlockNumber first = 0;
    BlockNumber count = 0;
    index.pages().change_meta([&](MetaPage &meta) {
        if (meta.sweep_block >= blocks)
            meta.sweep_block = meta.sweep_end = 0;
        first = meta.sweep_block;
        count = first < meta.sweep_end ? 1 : std::min(jump, blocks - first);
        meta.sweep_block += count;
    });
    if (count == 0)
        return false;
    // Every other try is of the last block. That is what remains of a stretch that had expired only
    // in part, and one row left over keeps a whole run.
    const bool has_deleted =
        clear_block(first + std::min<size_t>(random_below(size_t{2} * count), count - 1));
    if (has_deleted && count > 1)
        index.pages().change_meta([&](MetaPage &meta) {
            // Another writer may have gone further back, or round the end.
            if (meta.sweep_block <= first)
                return;
            meta.sweep_block = first;
            meta.sweep_end = std::max(meta.sweep_end, first + count);
        });
    return has_deleted;
}

// An index on the time would cost WAL for every claim. Instead a clock sweep goes over the log, and
// takes four steps for each block that is written. So expired rows make up about a sixtieth of the
// log if they lie together, and a quarter at worst. Where it finds some it goes on a little.
void Sweep::after_writing(size_t bytes_written) const {
    constexpr size_t bytes_per_step = BLCKSZ / 4;
    constexpr size_t max_extra_steps = 4;

    size_t steps = divide_at_random(bytes_written, bytes_per_step);
    if (steps == 0)
        return;
    const BlockNumber blocks = RelationGetNumberOfBlocks(index.log());
    const size_t max_steps = std::min<size_t>(blocks, steps + max_extra_steps);
    for (size_t done = 0; done < std::min(steps, max_steps); done++)
        steps += step(blocks) ? 1 : 0;
}

} // namespace advisory_ingest
