// The SQL functions that create, change, reset, grant and drop counters.
#include "counter/counter.h"
#include "counter/counter_tables.h"
#include "ledger/ledger_setup.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

LedgerName name_argument(FunctionCallInfo fcinfo) {
    return {"counter", required_string(fcinfo, 0, "name")};
}

void set_shard_count(LedgerDefinition &counter, Datum count) {
    if (DatumGetInt32(count) < 1 || DatumGetInt32(count) > max_shards)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"shards\" must be between 1 and %d, not %d", max_shards,
                       DatumGetInt32(count)));
    counter.set("shards", {count, false}, INT4OID);
}

// What a reader may select from.
const char *granted_relations(const LedgerDefinition &counter) {
    Vector relations{counter.find("totals"), counter.shards, counter.pages};
    if (const Oid holds = counter.find("holds"); OidIsValid(counter.held) && OidIsValid(holds))
        relations.push_back(holds);
    return comma_list(relations, qualified_name);
}

const char *role_argument(FunctionCallInfo fcinfo) {
    return NameStr(*DatumGetName(required_argument(fcinfo, 1, "role")));
}

} // namespace

SQL_FUNCTION(counter_create) {
    const LedgerName name = name_argument(fcinfo);
    if (!should_create(name, is_true(fcinfo, 7)))
        PG_RETURN_VOID();
    const Oid product = required_oid(fcinfo, 1, "product_type");
    const Oid request = required_oid(fcinfo, 2, "request_type");
    const bool bounded = DatumGetBool(required_argument(fcinfo, 4, "bounded"));
    const int64 initial = DatumGetInt64(required_argument(fcinfo, 6, "initial"));
    if (bounded && initial < 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"initial\" must not be negative for a bounded counter"));

    // The third column is a RequestKind.
    const std::array key{KeyType::of(product), KeyType::of(request), KeyType::of(CHAROID)};
    LedgerDefinition counter = create_ledger(name, std::span(key).first(bounded ? 3 : 2));
    set_shard_count(counter, required_argument(fcinfo, 3, "shards"));
    counter.set("bounded", fcinfo->args[4], BOOLOID);
    change_remember(counter, fcinfo->args[5]);
    counter.set("initial", fcinfo->args[6], INT8OID);
    create_counter_tables(counter);
    counter.store();
    PG_RETURN_VOID();
}

SQL_FUNCTION(counter_alter) {
    LedgerDefinition counter = definition_to_change(name_argument(fcinfo));
    if (!PG_ARGISNULL(1))
        set_shard_count(counter, PG_GETARG_DATUM(1));
    change_remember(counter, fcinfo->args[2]);
    counter.store();
    PG_RETURN_VOID();
}

SQL_FUNCTION(counter_grant) {
    const LedgerDefinition counter = definition_to_change(name_argument(fcinfo));
    const char *role = role_argument(fcinfo);
    const bool read_only = DatumGetBool(required_argument(fcinfo, 2, "read_only"));
    execute("SELECT advisory_ingest.grant_schemas(%s)", quote_literal_cstr(role));
    execute("GRANT SELECT ON %s TO %s", granted_relations(counter), quote_identifier(role));
    execute(read_only ? "REVOKE INSERT ON %s FROM %s" : "GRANT INSERT ON %s TO %s",
            qualified_name(counter.pages), quote_identifier(role));
    PG_RETURN_VOID();
}

SQL_FUNCTION(counter_revoke) {
    const LedgerDefinition counter = definition_to_change(name_argument(fcinfo));
    execute("REVOKE SELECT, INSERT ON %s FROM %s", granted_relations(counter),
            quote_identifier(role_argument(fcinfo)));
    PG_RETURN_VOID();
}

// Every call locks the shards first, so none is under way once they have been emptied.
SQL_FUNCTION(counter_reset) {
    const LedgerDefinition counter = definition_to_change(name_argument(fcinfo));
    as_owner(owner_of(counter.pages), [&] {
        for (const Oid table : {counter.shards, counter.held})
            if (OidIsValid(table))
                execute("TRUNCATE %s", qualified_name(table));
    });
    empty_ledger(counter);
    PG_RETURN_VOID();
}

SQL_FUNCTION(counter_drop) {
    if (const LedgerName name = name_argument(fcinfo); should_drop(name, is_true(fcinfo, 1)))
        drop_ledger(name);
    PG_RETURN_VOID();
}

} // namespace advisory_ingest
