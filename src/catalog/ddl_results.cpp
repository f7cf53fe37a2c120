#include "catalog/ddl_results.h"

#include "keys/arguments.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

// Much of the database's DDL comes here, so plans are kept.
Statement *make_kept(const char *sql) {
    return in_context(TopMemoryContext, [&] { return Statement::make(sql, {}); });
}

// One command can run others, as ADD COLUMN does for a sequence.
bool is_copy_of(const Node *command, Datum collected) {
    const Node *copy =
        reinterpret_cast<const CollectedCommand *>(DatumGetPointer(collected))->parsetree;
    const auto table = [](const Node *alter) {
        return reinterpret_cast<const AlterTableStmt *>(alter)->relation;
    };
    return nodeTag(copy) == nodeTag(command) &&
           (!IsA(command, AlterTableStmt) || equal(table(copy), table(command)));
}

bool is_locked_for_ddl(Oid table) {
    LOCKTAG tag;
    SET_LOCKTAG_RELATION(tag, MyDatabaseId, table);
    return compat::lock_held_by_me(tag, AccessExclusiveLock) ||
           compat::lock_held_by_me(tag, ShareUpdateExclusiveLock);
}

} // namespace

// Asking the server costs a third of a quick command. A name that leads to a table which the caller
// owns, and has locked as DDL does, spares that.
Oid altered_object(const Node *command) {
    const RangeVar *name =
        IsA(command, AlterTableStmt) ? reinterpret_cast<const AlterTableStmt *>(command)->relation
        : IsA(command, RenameStmt)   ? reinterpret_cast<const RenameStmt *>(command)->relation
                                     : nullptr;
    if (const Oid table = name != nullptr ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;
        OidIsValid(table) && is_locked_for_ddl(table) && compat::owns_relation(table, GetUserId()))
        return table;

    static Statement *query =
        make_kept("SELECT objid, command FROM pg_catalog.pg_event_trigger_ddl_commands()");
    Oid object = InvalidOid;
    with_spi([&] {
        const uint64 rows = query->run({}, {.read_only = true});
        for (uint64 row = 0; row < rows; row++)
            if (is_copy_of(command, result_field(row, 1).value_or(0)))
                object = DatumGetObjectId(result_field(row, 0).value_or(0));
    });
    return object;
}

Oid attached_partition(Oid parent, const AlterTableCmd &action) {
    const RangeVar *name = castNode(PartitionCmd, action.def)->name;
    const Oid partition = RangeVarGetRelid(name, NoLock, true);
    if (!get_rel_relispartition(partition) || get_partition_parent(partition, true) != parent)
        ereport(
            ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
            errmsg("the name of table \"%s\" changed while it was being attached", name->relname));
    return partition;
}

Vector<DroppedObject> dropped_objects() {
    static Statement *query = make_kept("SELECT object_type, objid, original, address_names"
                                        " FROM pg_catalog.pg_event_trigger_dropped_objects()");
    Vector<DroppedObject> objects;
    with_spi([&] {
        const uint64 rows = query->run({}, {.read_only = true});
        for (uint64 row = 0; row < rows; row++) {
            const auto field = [&](int column) { return result_field(row, column).value_or(0); };
            const std::string_view type = TextDatumGetCString(field(0));
            if ((type == "table" || type == "table column" || type == "index" ||
                 type == "trigger") &&
                field(3) != 0)
                objects.push_back({type, DatumGetObjectId(field(1)), DatumGetBool(field(2)),
                                   strings_in(field(3), "address_names")});
        }
    });
    return objects;
}

} // namespace advisory_ingest
