// The SQL functions through which views and grants get at definitions.
#include "keys/arguments.h"
#include "ledger/ledger_setup.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

bool is_bad_value(int sqlstate) {
    return ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_DATA_EXCEPTION ||
           ERRCODE_TO_CATEGORY(sqlstate) == ERRCODE_PROGRAM_LIMIT_EXCEEDED;
}

Vector<LedgerDefinition> chosen_definitions(FunctionCallInfo fcinfo) {
    if (!PG_ARGISNULL(2)) {
        const Oid relation = PG_GETARG_OID(2);
        const Oid indexed = IndexGetRelation(relation, true);
        return LedgerDefinition::of_table(OidIsValid(indexed) ? indexed : relation);
    }
    if (PG_ARGISNULL(1))
        return LedgerDefinition::all();
    const auto named = LedgerDefinition::named(
        {required_string(fcinfo, 0, "of_kind"), required_string(fcinfo, 1, "of_name")});
    return named ? Vector{*named} : Vector<LedgerDefinition>();
}

// Each column is the setting of its name, once the rest has been made into settings too.
HeapTuple row_of(LedgerDefinition definition, AttInMetadata &columns) {
    const auto set_table = [&](const char *column, Oid table) {
        definition.set(column, OidIsValid(table) ? psprintf("%u", table) : nullptr);
    };
    const auto set_key = [&, key = logged_key(definition)](const char *column, auto field) {
        definition.set(column, psprintf("{%s}", comma_list(key, [&](const KeyType &part) {
                                            return psprintf(INT64_FORMAT, int64{part.*field});
                                        })));
    };
    definition.set("kind", definition.kind);
    definition.set("name", definition.name);
    set_table("pages", definition.pages);
    set_table("log", definition.log);
    set_table("target", definition.target);
    set_table("shard_table", definition.shards);
    set_key("key_types", &KeyType::type);
    set_key("key_modifiers", &KeyType::typmod);
    set_key("key_collations", &KeyType::collation);

    Vector<char *> texts;
    for (int number = 1; number <= columns.tupdesc->natts; number++)
        texts.push_back(const_cast<char *>(definition[SPI_fname(columns.tupdesc, number)]));
    return BuildTupleFromCStrings(&columns, texts.data());
}

} // namespace

SQL_FUNCTION(ledger_definitions) {
    InitMaterializedSRF(fcinfo, 0);
    const auto &result = *reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo);
    AttInMetadata &columns = *TupleDescGetAttInMetadata(result.setDesc);
    MemoryContext scratch = create_scratch_context();
    for (const LedgerDefinition &definition : chosen_definitions(fcinfo))
        in_scratch(scratch, [&] {
            if (!PG_ARGISNULL(0) && strcmp(definition.kind, required_string(fcinfo, 0, "")) != 0)
                return;
            // One that its owner has garbled by hand must not take the views of all with it.
            HeapTuple row = nullptr;
            if (in_subtransaction(is_bad_value, [&] {
                    row = row_of(definition, columns);
                    return true;
                }) == nullptr)
                tuplestore_puttuple(result.setResult, row);
        });
    PG_RETURN_VOID();
}

SQL_FUNCTION(ledger_lock_definition) {
    const LedgerName name{required_string(fcinfo, 0, "kind"), required_string(fcinfo, 1, "name")};
    required_argument(fcinfo, 2, "role");
    PG_RETURN_OID(definition_to_change(name).pages);
}

SQL_FUNCTION(ledger_unchanged) {
    PG_RETURN_INTERVAL_P(create<Interval>(unchanged_interval));
}

} // namespace advisory_ingest
