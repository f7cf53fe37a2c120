#include "counter/counter_tables.h"

#include "ledger/ledger_setup.h"
#include "server/catalog.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

const char *type_sql(const LedgerDefinition &counter, size_t column) {
    const KeyType key = logged_key(counter)[column];
    return format_type_with_typemod(key.type, key.typmod);
}

void comment(LedgerName name, const char *view, const char *contents) {
    execute("COMMENT ON VIEW %s IS %s", name.qualified(view),
            quote_literal_cstr(psprintf("The %s of counter \"%s\".", contents, name.name)));
}

// Both views go by the statement's time, so that one query sees each unit in one place.
const char *totals_query(const LedgerDefinition &counter) {
    const char *rows = qualified_name(counter.shards);
    if (counter.is_set_to("bounded", "t"))
        rows = psprintf("(SELECT product, value FROM %s s (product, shard, value) UNION ALL"
                        " SELECT product, amount FROM %s WHERE expires_at <= statement_timestamp())"
                        " units",
                        rows, qualified_name(counter.held));
    return psprintf("SELECT product, (sum(value) + " INT64_FORMAT ")::bigint AS value"
                    " FROM %s GROUP BY product",
                    DatumGetInt64(counter.value("initial", INT8OID).value), rows);
}

void create_holds(LedgerDefinition &counter) {
    // Readers step over the index entries of past holds until a vacuum removes them.
    execute("CREATE TABLE %s (product %s, expires_at timestamptz, id bigint,"
            " request_id %s NOT NULL, amount bigint NOT NULL, asked bigint NOT NULL,"
            " PRIMARY KEY (product, expires_at, id)) USING heap WITH (toast_tuple_target = 4080,"
            " autovacuum_vacuum_scale_factor = 0.05, vacuum_index_cleanup = on,"
            " vacuum_truncate = off)",
            counter.qualified("held"), type_sql(counter, 0), type_sql(counter, 1));
    counter.held = counter.find("held");
    execute("CREATE VIEW %s AS SELECT product, request_id, amount, expires_at FROM %s"
            " WHERE expires_at > statement_timestamp()",
            counter.qualified("holds"), counter.qualified("held"));
    comment(counter, "holds", "open holds");
}

} // namespace

void create_counter_tables(LedgerDefinition &counter) {
    // No index on the value keeps updates HOT, given room for a batch that changes a whole page.
    execute("CREATE TABLE %s (product %s, shard integer, value bigint NOT NULL,"
            " PRIMARY KEY (product, shard))"
            " USING heap WITH (fillfactor = 50, toast_tuple_target = 4080)",
            counter.qualified("shards"), type_sql(counter, 0));
    counter.shards = counter.find("shards");
    if (counter.is_set_to("bounded", "t"))
        create_holds(counter);
    execute("CREATE VIEW %s AS %s", counter.qualified("totals"), totals_query(counter));
    comment(counter, "totals", "totals");
}

void add_holds(LedgerName name) {
    LedgerDefinition counter = LedgerDefinition::named(name).value_or(LedgerDefinition{name});
    if (!counter.is_set_to("bounded", "t") || !OidIsValid(counter.shards) ||
        logged_key(counter).size() < 2 || OidIsValid(counter.held))
        return;
    // They are the counter's, and would be left out of dumps as members. After an error the server
    // clears the flag in any case.
    const bool was_creating = std::exchange(creating_extension, false);
    const Oid owner = owner_of(counter.shards);
    create_holds(counter);
    for (const char *part : {"held", "holds"}) {
        execute("ALTER TABLE %s OWNER TO %s", counter.qualified(part),
                quote_identifier(GetUserNameFromId(owner, false)));
        // With --clean, a dump of 0.1.0 drops only the relations that it knows.
        const ObjectAddress added{RelationRelationId, counter.find(part), 0};
        const ObjectAddress shards{RelationRelationId, counter.shards, 0};
        recordDependencyOn(&added, &shards, DEPENDENCY_AUTO);
    }
    if (const Oid totals = counter.find("totals");
        get_rel_relkind(totals) == RELKIND_VIEW && owner_of(totals) == owner)
        execute("CREATE OR REPLACE VIEW %s AS %s", qualified_name(totals), totals_query(counter));
    counter.store();
    creating_extension = was_creating;
}

} // namespace advisory_ingest
