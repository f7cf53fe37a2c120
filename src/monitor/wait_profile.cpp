#include "monitor/wait_profile.h"

#include "keys/keys.h"
#include "monitor/query_shape.h"

namespace advisory_ingest {

namespace {

// Microseconds on a clock that is never set back.
int64 now() {
    instr_time time;
    INSTR_TIME_SET_CURRENT(time);
    return static_cast<int64>(INSTR_TIME_GET_MICROSEC(time));
}

void sleep_until(int64 moment) {
    // Looking up a name leaves a snapshot behind.
    InvalidateCatalogSnapshot();
    for (int64 left = moment - now(); left > 0; left = moment - now()) {
        const int64 milliseconds = std::min<int64>((left + 999) / 1000, PG_INT32_MAX);
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds,
                  WAIT_EVENT_PG_SLEEP);
        ResetLatch(MyLatch);
        CHECK_FOR_INTERRUPTS();
    }
}

const char *text_at(uint64 row, int column) {
    const std::optional<Datum> field = result_field(row, column);
    return field ? TextDatumGetCString(*field) : nullptr;
}

const char *shape_at(uint64 row, int column) {
    const char *query = text_at(row, column);
    return query != nullptr ? query_shape(query) : nullptr;
}

uint64 hash_pair(const char *first, const char *second, uint64 seed) {
    for (const char *text : {first, second})
        seed = hash_of(text != nullptr ? text : "", seed);
    return seed;
}

} // namespace

void WaitProfile::record(int64 duration, int64 period) {
    MemoryContext scratch = create_scratch_context();
    const int64 start = now();
    for (int64 elapsed = 0; elapsed < duration;) {
        in_scratch(scratch, [&] { look(); });
        // A look that takes too long costs the next one its turn.
        elapsed = std::min(((now() - start) / period + 1) * period, duration);
        sleep_until(start + elapsed);
    }
    MemoryContextDelete(scratch);
    finish();
}

void WaitProfile::look() {
    // Otherwise pg_stat_activity stands still until the transaction ends.
    pgstat_clear_backend_activity_snapshot();
    PushActiveSnapshot(GetTransactionSnapshot());
    with_spi([&] {
        const uint64 rows = activity_->run({});
        for (uint64 row = 0; row < rows; row++)
            count(row);
    });
    PopActiveSnapshot();
    rounds_++;
}

void WaitProfile::count(uint64 row) {
    Line seen{};
    seen.event = text_at(row, 0);
    seen.object = text_at(row, 1);
    seen.query = shape_at(row, 2);
    seen.blocker_query = shape_at(row, 3);
    seen.doing = hash_pair(seen.event, seen.query, 0);
    seen.hash = hash_pair(seen.object, seen.blocker_query, seen.doing);

    bool found = false;
    Line &line = *static_cast<Line *>(hash_search(table_, &seen.hash, HASH_ENTER, &found));
    if (!found) {
        for (const char **text : {&seen.event, &seen.object, &seen.query, &seen.blocker_query})
            if (*text != nullptr)
                *text = MemoryContextStrdup(context_, *text);
        line = seen;
    }
    line.samples++;
    samples_++;

    // Boyer and Moore's majority vote.
    if (const std::optional<Datum> blocker = result_field(row, 4)) {
        if (line.blocker_lead == 0)
            line.blocker = DatumGetInt32(*blocker);
        line.blocker_lead += line.blocker == DatumGetInt32(*blocker) ? 1 : -1;
    }
}

void WaitProfile::finish() {
    Vector<Line *> all;
    for_each_entry<Line>(table_, [&](Line &line) { all.push_back(&line); });

    // A backend that has been granted its lock, but has not yet run again, still reports the wait,
    // while the lock table no longer says for what. On a hot row most waiters are in that state.
    // They are counted with the commonest wait of the same event and query that is explained.
    std::ranges::sort(all, {}, [](const Line *line) {
        return std::pair(line->doing, line->object != nullptr ? -line->samples : 0);
    });
    Line *commonest = nullptr;
    for (Line *line : all) {
        if (commonest == nullptr || commonest->doing != line->doing)
            commonest = line;
        if (line != commonest && line->object == nullptr)
            commonest->samples += line->samples;
        else
            lines_.push_back(line);
    }
    std::ranges::sort(lines_, std::ranges::greater(), &Line::samples);
}

} // namespace advisory_ingest
