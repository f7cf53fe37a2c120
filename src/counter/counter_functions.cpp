// The SQL functions of counters. A call that changes one is claimed in the ledger, and then applied
// to the shards.
//
// The ledger's key is (product, request id). A bounded counter adds a third column that tells a
// restock from a take.
#include "counter/counter_upkeep.h"
#include "counter/deposit.h"
#include "counter/dropped_products.h"
#include "counter/take_state.h"
#include "counter/takes.h"

namespace advisory_ingest {

namespace {

const Counter &counter_argument(FunctionCallInfo fcinfo, int number) {
    return Counter::named(required_argument(fcinfo, number, "counter"));
}

const Counter &counter_to_manage(Datum name) {
    const Counter &counter = Counter::named(name);
    counter.storage().require_ownership(counter.subject);
    return counter;
}

std::optional<Argument> amounts_argument(FunctionCallInfo fcinfo, int number) {
    if (PG_ARGISNULL(number))
        return std::nullopt;
    return Argument::of_array(PG_GETARG_DATUM(number), "amounts");
}

Datum as_text(TakeAnswer answer) {
    static constexpr std::array words{"taken",   "already_taken", "released", "refused",
                                      "expired", "confirmed",     "unknown"};
    return CStringGetTextDatum(words[static_cast<size_t>(answer)]);
}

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

// For a function whose second argument is the request id. Returns what use(Cart) does.
template <typename Use>
auto with_cart(FunctionCallInfo fcinfo, const Counter &counter, const Argument &products,
               const std::optional<Argument> &amounts, Use use) {
    const Argument request_id = Argument::single(fcinfo, 1, "request_id");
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

// Without amounts, each is 1. One answer for each product.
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

Datum take(FunctionCallInfo fcinfo, const Counter &counter, const Argument &products,
           const std::optional<Argument> &amounts) {
    // A query that began before the update from 0.1.0 does not pass it.
    const Interval *hold = PG_NARGS() <= 4 || PG_ARGISNULL(4) ? nullptr : PG_GETARG_INTERVAL_P(4);
    return as_text(with_cart(fcinfo, counter, products, amounts, [&](const Cart &cart) {
        return take_cart(cart,
                         hold != nullptr ? std::optional(deadline_after(*hold)) : std::nullopt);
    }));
}

} // namespace

SQL_FUNCTION(sharded_incr) {
    const Counter &counter = counter_argument(fcinfo, 3);
    PG_RETURN_BOOL(increment(counter, Argument::single(fcinfo, 0, "product"),
                             Argument::single(fcinfo, 1, "request_id"),
                             Argument::single(fcinfo, 2, "amount"))[0]);
}

SQL_FUNCTION(sharded_incr_batch) {
    const Counter &counter = counter_argument(fcinfo, 3);
    return boolean_array(increment(counter, Argument::batch(fcinfo, 0, "products"),
                                   Argument::batch(fcinfo, 1, "request_ids"),
                                   amounts_argument(fcinfo, 2)));
}

SQL_FUNCTION(sharded_value) {
    const Counter &counter = counter_argument(fcinfo, 1);
    if (pg_class_aclcheck(counter.shard_table.id, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
        raise_permission_denied(counter.subject);
    const Datum product = counter.read_products(Argument::single(fcinfo, 0, "product"))[0];
    ShardTable table(counter, AccessShareLock);
    const Total total = table.total_in_transaction(product);
    table.close();
    if (!fits_bigint(total))
        counter.raise_overflow(product);
    PG_RETURN_INT64(static_cast<int64>(total));
}

SQL_FUNCTION(sharded_take) {
    const Counter &counter = counter_argument(fcinfo, 3);
    return take(fcinfo, counter, Argument::single(fcinfo, 0, "product"),
                Argument::single(fcinfo, 2, "amount"));
}

SQL_FUNCTION(sharded_take_all) {
    const Counter &counter = counter_argument(fcinfo, 3);
    return take(fcinfo, counter, Argument::batch(fcinfo, 0, "products"),
                amounts_argument(fcinfo, 2));
}

SQL_FUNCTION(sharded_confirm) {
    const Counter &counter = counter_argument(fcinfo, 2);
    return as_text(with_cart(fcinfo, counter, Argument::single(fcinfo, 0, "product"), std::nullopt,
                             confirm_cart));
}

SQL_FUNCTION(sharded_confirm_all) {
    const Counter &counter = counter_argument(fcinfo, 2);
    return as_text(with_cart(fcinfo, counter, Argument::batch(fcinfo, 0, "products"), std::nullopt,
                             confirm_cart));
}

SQL_FUNCTION(sharded_release) {
    const Counter &counter = counter_argument(fcinfo, 2);
    // A query that began before the update from 0.1.0 does not pass it.
    const int64 keep = PG_NARGS() <= 3 ? 0 : DatumGetInt64(required_argument(fcinfo, 3, "keep"));
    if (keep < 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"keep\" must be zero or more, not " INT64_FORMAT, keep));
    PG_RETURN_INT64(with_cart(fcinfo, counter, Argument::single(fcinfo, 0, "product"), std::nullopt,
                              [&](const Cart &cart) { return release_line(cart, keep); }));
}

SQL_FUNCTION(counter_open_holds) {
    const std::optional<LedgerDefinition> counter =
        LedgerDefinition::named({"counter", required_string(fcinfo, 0, "name")});
    bool is_missing = false;
    const bool is_allowed =
        counter && (has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS) ||
                    pg_class_aclcheck_ext(counter->pages, GetUserId(), ACL_SELECT | ACL_INSERT,
                                          &is_missing) == ACLCHECK_OK);
    const std::optional<int64> count = is_allowed ? count_open_holds(*counter) : std::nullopt;
    if (!count)
        PG_RETURN_NULL();
    PG_RETURN_INT64(*count);
}

SQL_FUNCTION(counter_drop_products) {
    PreventCommandIfReadOnly("drop_products()");
    const Counter &counter = counter_to_manage(required_argument(fcinfo, 1, "counter"));
    PG_RETURN_INT64(drop_products(counter, Argument::batch(fcinfo, 0, "products")));
}

SQL_FUNCTION(counter_compact) {
    PreventCommandIfReadOnly("compact_counter()");
    as_procedure(fcinfo, [&] {
        const Datum name = CStringGetTextDatum(required_string(fcinfo, 0, "name"));
        const Oid table = counter_to_manage(name).shard_table.id;
        // Each step starts from a product in the memory of the step before.
        std::array memory{create_scratch_context(), create_scratch_context()};
        std::optional<Datum> after;
        do {
            std::swap(memory[0], memory[1]);
            MemoryContextReset(memory[0]);
            run_and_commit([&] {
                const Counter &counter = counter_to_manage(name);
                // Between commits, another counter of another product type can take the name.
                after = counter.shard_table.id != table
                            ? std::nullopt
                            : in_context(memory[0], [&] { return compact_some(counter, after); });
            });
        } while (after);
    });
    PG_RETURN_VOID();
}

} // namespace advisory_ingest
