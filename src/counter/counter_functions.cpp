// The SQL functions of counters.
#include "counter/counter_requests.h"
#include "counter/counter_upkeep.h"
#include "counter/shard_table.h"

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

Argument request_argument(FunctionCallInfo fcinfo) {
    return Argument::single(fcinfo, 1, "request_id");
}

// A query that began before the update from 0.1.0 does not pass it.
const Interval *hold_argument(FunctionCallInfo fcinfo) {
    return PG_NARGS() <= 4 || PG_ARGISNULL(4) ? nullptr : PG_GETARG_INTERVAL_P(4);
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
    const Argument amounts = Argument::single(fcinfo, 2, "amount");
    const Argument products = Argument::single(fcinfo, 0, "product");
    return as_text(
        take(counter, products, request_argument(fcinfo), amounts, hold_argument(fcinfo)));
}

SQL_FUNCTION(sharded_take_all) {
    const Counter &counter = counter_argument(fcinfo, 3);
    const std::optional<Argument> amounts = amounts_argument(fcinfo, 2);
    const Argument products = Argument::batch(fcinfo, 0, "products");
    return as_text(
        take(counter, products, request_argument(fcinfo), amounts, hold_argument(fcinfo)));
}

SQL_FUNCTION(sharded_confirm) {
    const Counter &counter = counter_argument(fcinfo, 2);
    const Argument products = Argument::single(fcinfo, 0, "product");
    return as_text(confirm(counter, products, request_argument(fcinfo)));
}

SQL_FUNCTION(sharded_confirm_all) {
    const Counter &counter = counter_argument(fcinfo, 2);
    const Argument products = Argument::batch(fcinfo, 0, "products");
    return as_text(confirm(counter, products, request_argument(fcinfo)));
}

SQL_FUNCTION(sharded_release) {
    const Counter &counter = counter_argument(fcinfo, 2);
    // A query that began before the update from 0.1.0 does not pass it.
    const int64 keep = PG_NARGS() <= 3 ? 0 : DatumGetInt64(required_argument(fcinfo, 3, "keep"));
    if (keep < 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"keep\" must be zero or more, not " INT64_FORMAT, keep));
    const Argument product = Argument::single(fcinfo, 0, "product");
    PG_RETURN_INT64(release(counter, product, request_argument(fcinfo), keep));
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
