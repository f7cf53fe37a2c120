// Version 0.1.0 kept definitions as the rows of two registries, and its dumps copy rows into them.
#include "counter/counter_tables.h"
#include "keys/keys.h"
#include "server/catalog.h"
#include "server/scopes.h"
#include "stream/stream_setup.h"

namespace advisory_ingest {

// A row trigger that stores the row as a definition, and not as a row. Its argument is the kind.
SQL_FUNCTION(define_from_registry) {
    const auto *event = reinterpret_cast<const TriggerData *>(fcinfo->context);
    if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_FOR_ROW(event->tg_event) ||
        event->tg_trigger->tgnargs != 1)
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function \"define_from_registry\" is only for the registries' triggers"));
    LedgerDefinition definition{{event->tg_trigger->tgargs[0], ""}};
    TupleDesc columns = RelationGetDescr(event->tg_relation);
    for (int number = 1; number <= columns->natts; number++) {
        const std::string_view column = SPI_fname(columns, number);
        const Oid type = SPI_gettypeid(columns, number);
        NullableDatum field{};
        field.value = heap_getattr(event->tg_trigtuple, number, columns, &field.isnull);
        if (column == "name" && !field.isnull)
            definition.name = value_as_text(field.value, type);
        else if (column == "target" && type == REGCLASSOID)
            definition.target = field.isnull ? InvalidOid : DatumGetObjectId(field.value);
        else
            definition.set(column.data(), field, type);
    }

    if (definition.is_stream())
        definition.set("on_unknown", "error");
    definition.pages = definition.find("pages");
    definition.log = definition.find("log");
    definition.shards = definition.find("shards");
    // A row could outlast its tables, and a stream its target.
    if (!OidIsValid(owner_of(definition.target)))
        definition.target = InvalidOid;
    // See forget_between.cpp.
    if (OidIsValid(definition.target) && definition.name != default_name)
        definition.set("unmarked_until", {TimestampTzGetDatum(GetCurrentTimestamp()), false},
                       TIMESTAMPTZOID);
    if (OidIsValid(definition.pages))
        with_fixed_search_path([&] {
            definition.store();
            copy_row_security(definition);
            if (definition.is_stream())
                update_rejects_table(definition);
            else
                add_holds(definition);
        });
    return PointerGetDatum(nullptr);
}

} // namespace advisory_ingest
