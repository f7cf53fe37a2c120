#include "catalog/dropped_objects.h"

#include "keys/arguments.h"
#include "server/statement.h"

namespace advisory_ingest {

// Every DROP in the database comes here, so the plan is kept.
Vector<DroppedObject> dropped_objects() {
    static Statement *query = nullptr;
    if (query == nullptr)
        query = in_context(TopMemoryContext, [] {
            return Statement::make("SELECT object_type, objid, original, address_names"
                                   " FROM pg_catalog.pg_event_trigger_dropped_objects()",
                                   {});
        });
    Vector<DroppedObject> objects;
    with_spi([&] {
        const uint64 rows = query->run({}, {.read_only = true});
        for (uint64 row = 0; row < rows; row++) {
            const auto field = [&](int column) { return result_field(row, column).value_or(0); };
            const std::string_view type = TextDatumGetCString(field(0));
            if ((type == "table column" || type == "index" || type == "trigger") && field(3) != 0)
                objects.push_back({type, DatumGetObjectId(field(1)), DatumGetBool(field(2)),
                                   strings_in(field(3), "address_names")});
        }
    });
    return objects;
}

} // namespace advisory_ingest
