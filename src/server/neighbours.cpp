#include "server/neighbours.h"

#include "server/catalog.h"

namespace advisory_ingest {

namespace {

// InvalidOid in a database without Citus.
Oid citus_catalog(const char *name) {
    return get_relname_relid(name, PG_CATALOG_NAMESPACE);
}

// Without a query, which could not be run in the middle of a parallel one. matches(field) is given
// a function from a column's name to its value.
template <typename Matches>
bool has_row(Oid catalog, Matches matches) {
    Relation relation = table_open(catalog, AccessShareLock);
    SysScanDesc scan = systable_beginscan(relation, InvalidOid, false, nullptr, 0, nullptr);
    HeapTuple row = nullptr;
    const auto field = [&](const char *column) {
        const AttrNumber number = get_attnum(catalog, column);
        bool is_null = false;
        if (number == InvalidAttrNumber)
            elog(ERROR, "catalog \"%s\" has no column \"%s\"", get_rel_name(catalog), column);
        return heap_getattr(row, number, RelationGetDescr(relation), &is_null);
    };
    bool found = false;
    while (!found && (row = systable_getnext(scan)) != nullptr)
        found = matches(field);
    systable_endscan(scan);
    table_close(relation, AccessShareLock);
    return found;
}

} // namespace

bool is_hypertable(Oid table) {
    const Oid catalog =
        get_relname_relid("hypertable", get_namespace_oid("_timescaledb_catalog", true));
    if (!OidIsValid(catalog) || !OidIsValid(get_extension_oid("timescaledb", true)))
        return false;
    const Vector<FormData_pg_inherits> parents = parents_of(table).all();
    return has_row(catalog, [&](auto field) {
        const Oid listed =
            get_relname_relid(DatumGetCString(field("table_name")),
                              get_namespace_oid(DatumGetCString(field("schema_name")), true));
        return listed == table || contains(parents, listed, &FormData_pg_inherits::inhparent);
    });
}

void require_active_timescaledb(Oid hypertable) {
    const char *restoring = GetConfigOption("timescaledb.restoring", true, false);
    if (restoring == nullptr || strcmp(restoring, "off") != 0)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("a stream cannot use hypertable \"%s\" while TimescaleDB is restoring or "
                       "not loaded",
                       get_rel_name(hypertable)),
                errhint("After a restore, call timescaledb_post_restore() and connect again."));
}

// Citus can only be preloaded, so other servers pay for one test of a flag.
bool has_citus() {
    static const bool is_loaded = GetConfigOption("citus.version", true, false) != nullptr;
    return is_loaded && OidIsValid(citus_catalog("pg_dist_partition"));
}

bool is_citus_table(Oid table) {
    return has_citus() && has_row(citus_catalog("pg_dist_partition"), [&](auto field) {
               return DatumGetObjectId(field("logicalrelid")) == table;
           });
}

bool is_citus_shard(Oid table) {
    if (!has_citus())
        return false;
    const Oid argument = REGCLASSOID;
    const Oid function = GetSysCacheOid3(
        PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum("relation_is_a_known_shard"),
        PointerGetDatum(buildoidvector(&argument, 1)), ObjectIdGetDatum(PG_CATALOG_NAMESPACE));
    return DatumGetBool(OidFunctionCall1(function, ObjectIdGetDatum(table)));
}

bool may_come_from_citus(const void *command) {
    const auto is_it = [&](const PlannedStmt *sent) { return equal(sent->utilityStmt, command); };
    return has_citus() && ActivePortal != nullptr &&
           std::ranges::none_of(items<PlannedStmt>(ActivePortal->stmts), is_it);
}

void require_own_rows(Oid table, const char *feature) {
    const char *kind = is_citus_table(table)  ? "Citus table"
                       : is_hypertable(table) ? "hypertable"
                                              : nullptr;
    if (kind != nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("%s cannot be used on %s \"%s\"", feature, kind, get_rel_name(table)),
                errdetail("Its rows are in other tables, which its indexes do not cover."));
}

// Citus runs the extension's script on each worker, too.
void require_coordinator() {
    if (!has_citus() || creating_extension)
        return;
    if (std::string_view(application_name).starts_with("citus_internal "))
        raise_call_in_shard();
    // The coordinator is group 0.
    if (has_row(citus_catalog("pg_dist_local_group"),
                [](auto field) { return DatumGetInt32(field("groupid")) != 0; }))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("streams, counters and key locks cannot be used on a Citus worker"),
                errdetail("It does not know the keys of the other nodes."),
                errhint("Connect to the coordinator."));
}

void raise_call_in_shard() {
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("streams, counters and key locks cannot be used in a query that Citus runs on "
                   "its shards"),
            errhint("Read the rows in a MATERIALIZED WITH query, or gather them with array_agg(), "
                    "so that the call is made on the coordinator."));
}

} // namespace advisory_ingest
