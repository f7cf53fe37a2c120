#include "catalog/inheritance.h"

#include "server/scopes.h"
#include "server/statement.h"

namespace advisory_ingest {

bool has_inheritance_children(Oid table) {
    return get_rel_relkind(table) == RELKIND_RELATION &&
           (find_inheritance_children(table, NoLock) != NIL || is_hypertable(table));
}

bool is_hypertable(Oid table) {
    if (!OidIsValid(get_extension_oid("timescaledb", true)))
        return false;
    bool found = false;
    with_fixed_search_path([&] {
        with_spi([&] {
            const std::array values{ObjectIdGetDatum(table)};
            found =
                Statement::make("SELECT FROM _timescaledb_catalog.hypertable, pg_class c"
                                " JOIN pg_namespace n ON n.oid = c.relnamespace"
                                " WHERE (c.oid, relname, nspname) = ($1, table_name, schema_name)",
                                {OIDOID})
                    ->run(values, {.snapshot = GetLatestSnapshot(), .read_only = true}) > 0;
        });
    });
    return found;
}

} // namespace advisory_ingest
