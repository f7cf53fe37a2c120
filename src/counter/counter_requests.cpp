#include "counter/counter_requests.h"

#include "counter/deposit.h"
#include "counter/dropped_products.h"
#include "counter/take_state.h"

namespace advisory_ingest {

namespace {

Ledger open_ledger(const Counter &counter) {
    const LedgerStorage &storage = counter.storage();
    storage.require_claim_right(counter.subject);
    return {storage, counter.subject, counter.retention};
}

std::span<Line> read_lines(const Counter &counter, const Argument &products,
                           const std::optional<Argument> &amounts, RequestKind kind) {
    if (amounts)
        products.require_same_size(*amounts);
    const std::span<const Datum> values = counter.read_products(products);
    const std::span<Line> lines = allocate<Line>(values.size());
    for (size_t i = 0; i < lines.size(); i++) {
        CHECK_FOR_INTERRUPTS();
        if (amounts && amounts->nulls[i])
            amounts->position(i).raise_null();
        const int64 amount = amounts ? DatumGetInt64(amounts->values[i]) : 1;
        if (kind == RequestKind::take && amount <= 0)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("%s must be positive, not " INT64_FORMAT,
                           amounts->position(i).describe(), amount));
        if (counter.bounded && amount < 0)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("%s must not be negative for bounded counter \"%s\"",
                           amounts->position(i).describe(), counter.subject.name),
                    errhint("Use sharded_take() to take units away."));
        lines[i] = {values[i], amount};
    }
    return lines;
}

// A single request id goes with every line.
Keys keys_of(const Counter &counter, std::span<const Line> lines, const Argument &request_ids,
             RequestKind kind) {
    const std::span<const Datum> ids = counter.request_reader->read_all(request_ids).values;
    const Keys keys = Keys::make(lines.size(), counter.bounded ? 3 : 2);
    for (size_t i = 0; i < lines.size(); i++) {
        keys[i][0] = lines[i].product;
        keys[i][1] = ids[request_ids.is_batch ? i : 0];
        if (counter.bounded)
            keys[i][2] = CharGetDatum(static_cast<char>(kind));
    }
    return keys;
}

// A day is 24 hours, whatever the session's time zone.
TimestampTz deadline_after(const Interval &hold) {
    const TimestampTz now = GetCurrentTimestamp();
    const TimestampTz deadline = DatumGetTimestamp(DirectFunctionCall2(
        timestamp_pl_interval, TimestampGetDatum(now), IntervalPGetDatum(&hold)));
    if (deadline <= now || TIMESTAMP_NOT_FINITE(deadline))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"hold\" must be positive and finite, not \"%s\"",
                       value_as_text(IntervalPGetDatum(&hold), INTERVALOID)),
                errhint("Pass null to take the units for good."));
    return std::max(deadline, earliest_deadline);
}

// Returns what use(Cart) does.
template <typename Use>
auto with_cart(const Counter &counter, const Argument &products, const Argument &request_id,
               const std::optional<Argument> &amounts, Use use) {
    Ledger ledger = open_ledger(counter);
    if (!counter.bounded)
        ereport(
            ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("counter \"%s\" is not bounded", counter.subject.name),
            errhint(
                "Takes, holds and releases need a counter that was created with bounded => true."));
    const std::span<const Line> lines =
        merge_lines(counter, read_lines(counter, products, amounts, RequestKind::take));
    const auto result =
        use(Cart{counter, ledger, lines, keys_of(counter, lines, request_id, RequestKind::take)});
    ledger.close();
    return result;
}

} // namespace

std::span<bool> increment(const Counter &counter, const Argument &products,
                          const Argument &request_ids, const std::optional<Argument> &amounts) {
    Ledger ledger = open_ledger(counter);
    products.require_same_size(request_ids);
    const std::span<Line> lines = read_lines(counter, products, amounts, RequestKind::increment);
    const std::span<const KeyStatus> statuses =
        ledger.claim(keys_of(counter, lines, request_ids, RequestKind::increment));

    const std::span<bool> answers = allocate<bool>(lines.size());
    size_t accepted = 0;
    for (size_t i = 0; i < lines.size(); i++) {
        answers[i] = is_accepted(statuses, i);
        if (answers[i])
            lines[accepted++] = lines[i];
    }
    if (accepted > 0)
        with_shards(counter, [&](ShardTable &table) {
            hold_off_drops(counter);
            deposit(table, merge_lines(counter, lines.first(accepted)));
        });
    ledger.count_outcomes(accepted, lines.size() - accepted);
    ledger.close();
    return answers;
}

TakeAnswer take(const Counter &counter, const Argument &products, const Argument &request_id,
                const std::optional<Argument> &amounts, const Interval *hold) {
    return with_cart(counter, products, request_id, amounts, [&](const Cart &cart) {
        return take_cart(cart,
                         hold != nullptr ? std::optional(deadline_after(*hold)) : std::nullopt);
    });
}

TakeAnswer confirm(const Counter &counter, const Argument &products, const Argument &request_id) {
    return with_cart(counter, products, request_id, std::nullopt, confirm_cart);
}

int64 release(const Counter &counter, const Argument &product, const Argument &request_id,
              int64 keep) {
    return with_cart(counter, product, request_id, std::nullopt,
                     [&](const Cart &cart) { return release_line(cart, keep); });
}

} // namespace advisory_ingest
