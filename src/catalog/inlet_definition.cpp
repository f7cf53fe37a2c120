#include "catalog/inlet_definition.h"

#include "server/catalog.h"

namespace advisory_ingest {

std::optional<InletDefinition> InletDefinition::find(Oid relation) {
    HeapTuple row = SearchSysCacheCopy1(FOREIGNTABLEREL, ObjectIdGetDatum(relation));
    if (row == nullptr || fields_of<FormData_pg_foreign_table>(row).ftserver !=
                              get_foreign_server_oid(inlet_server, false))
        return std::nullopt;
    const auto options = varying_field(FOREIGNTABLEREL, row, Anum_pg_foreign_table_ftoptions);
    InletDefinition inlet{relation};
    for (DefElem *option : items<DefElem>(untransformRelOptions(options.value_or(0))))
        if (strcmp(option->defname, "stream") == 0)
            inlet.stream = defGetString(option);
        else if (strcmp(option->defname, "raw") == 0)
            inlet.is_raw = strcmp(defGetString(option), "true") == 0;
    return inlet;
}

InletDefinition InletDefinition::of(Oid relation) {
    if (const std::optional<InletDefinition> inlet = find(relation))
        return *inlet;
    const char *name = get_rel_name(relation);
    ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
            errmsg("\"%s\" is not an inlet", name != nullptr ? name : psprintf("%u", relation)));
}

Vector<InletDefinition> InletDefinition::of_stream(const LedgerDefinition &stream) {
    const ObjectAddress server{ForeignServerRelationId, get_foreign_server_oid(inlet_server, false),
                               0};
    Vector<InletDefinition> inlets;
    for (const Oid table : dependents_of(server, RelationRelationId))
        if (const std::optional<InletDefinition> inlet = find(table);
            inlet && strcmp(inlet->stream, stream.name) == 0 &&
            owner_of(table) == owner_of(stream.pages))
            inlets.push_back(*inlet);
    return inlets;
}

} // namespace advisory_ingest
