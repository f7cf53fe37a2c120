// The part of following a target's DDL that SQL cannot do.
#include "server/catalog.h"
#include "server/list.h"
#include "stream/learn.h"

namespace advisory_ingest {

namespace {

bool name_one_type(const TypeName *left, const TypeName *right) {
    Oid left_type = InvalidOid;
    Oid right_type = InvalidOid;
    int32 left_modifier = -1;
    int32 right_modifier = -1;
    typenameTypeIdAndMod(nullptr, left, &left_type, &left_modifier);
    typenameTypeIdAndMod(nullptr, right, &right_type, &right_modifier);
    return left_type == right_type && (left_modifier == right_modifier || left_modifier < 0);
}

// Whether ALTER COLUMN TYPE has no USING, or one that only casts the column to its new type.
bool only_casts(const AlterTableCmd &change) {
    const ColumnDef &column = *castNode(ColumnDef, change.def);
    Node *value = column.raw_default;
    if (value == nullptr)
        return true;
    if (IsA(value, TypeCast) && name_one_type(castNode(TypeCast, value)->typeName, column.typeName))
        value = castNode(TypeCast, value)->arg;
    if (!IsA(value, ColumnRef))
        return false;
    auto *name = static_cast<Node *>(llast(castNode(ColumnRef, value)->fields));
    return IsA(name, String) && strcmp(strVal(name), change.name) == 0;
}

// The query reads the latest settings, and gives a name in its first column. Whoever alters a table
// need have no right to its streams, so this runs as a superuser, and must run no user's code.
template <typename Visit>
void for_each_stream(const char *query, Oid table, const char *column, Visit visit) {
    as_role(BOOTSTRAP_SUPERUSERID, [&] {
        Vector<Datum> names;
        with_spi([&] {
            const std::array values{ObjectIdGetDatum(table), CStringGetTextDatum(column)};
            const uint64 count = Statement::make(query, {OIDOID, TEXTOID})
                                     ->run(values, {.snapshot = GetLatestSnapshot()});
            for (uint64 row = 0; row < count; row++)
                names.push_back(datumCopy(result_field(row, 0).value_or(0), false, -1));
        });
        std::ranges::for_each(names, visit);
    });
}

void refuse_if_in_key(Oid table, const char *column) {
    const char *query = R"(
        WITH RECURSIVE altered (id) AS (
            SELECT $1 UNION SELECT inhrelid FROM altered JOIN pg_inherits ON inhparent = id)
        SELECT name FROM advisory_ingest.stream_settings JOIN altered ON target = id
        WHERE $2 = ANY (key))";
    for_each_stream(query, table, column, [&](Datum stream) {
        ereport(
            ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("cannot compute column \"%s\" anew because it is in the key of stream \"%s\"",
                   column, TextDatumGetCString(stream)),
            errdetail("The stream can only cast the keys that it knows to the new type."),
            errhint("Drop the stream, alter the table and create the stream again, in one "
                    "transaction."));
    });
}

void learn_keys_of(Oid child) {
    const char *query = R"(
        WITH RECURSIVE above (id) AS (
            SELECT $1 UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = id)
        SELECT name FROM advisory_ingest.stream_settings JOIN above ON target = id
        WHERE id <> $1 ORDER BY name)";
    for_each_stream(query, child, "", [&](Datum stream) {
        if (!may_have_rows(child))
            return;
        const Oid log = find_storage("stream", TextDatumGetCString(stream), "log", AccessShareLock);
        if (OidIsValid(log))
            as_owner(owner_of(log), [&] { learn_attached_keys(Stream::named(stream), child); });
    });
}

void hide_keys_of(Oid table) {
    const char *query = R"(
        SELECT name, advisory_ingest.hide_as_target_does(name)
        FROM advisory_ingest.stream_settings WHERE target = $1)";
    for_each_stream(query, table, "", [](Datum) {});
}

} // namespace

// An event trigger, at the end of a command. It reads the names in it under the user's search_path.
SQL_FUNCTION(stream_follow_altered_table) {
    if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function \"follow_altered_table\" was not called as an event trigger"));
    Node *tree = reinterpret_cast<EventTriggerData *>(fcinfo->context)->parsetree;
    if (!IsA(tree, AlterTableStmt))
        PG_RETURN_VOID();
    const auto &statement = *castNode(AlterTableStmt, tree);
    const Oid table = RangeVarGetRelid(statement.relation, NoLock, true);
    for (const ListCell &cell : cells(OidIsValid(table) ? statement.cmds : NIL)) {
        const auto &change = *lfirst_node(AlterTableCmd, &cell);
        if (change.subtype == AT_AlterColumnType && !only_casts(change))
            refuse_if_in_key(table, change.name);
        else if (change.subtype == AT_AttachPartition)
            learn_keys_of(
                RangeVarGetRelid(castNode(PartitionCmd, change.def)->name, NoLock, false));
        else if (change.subtype == AT_AddInherit)
            learn_keys_of(table);
        else if (change.subtype == AT_EnableRowSecurity)
            hide_keys_of(table);
    }
    PG_RETURN_VOID();
}

// As the log's owner, who may have given the column a type with a cast of their own.
SQL_FUNCTION(stream_retype_log) {
    const Oid log = PG_GETARG_OID(0);
    const Oid type = PG_GETARG_OID(2);
    const Oid collation = PG_GETARG_OID(4);
    if (get_rel_relkind(log) != RELKIND_RELATION || !get_typisdefined(type) ||
        (OidIsValid(collation) && get_collation_name(collation) == nullptr))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("there is no such table, type or collation"));
    if (!compat::owns_relation(log, GetUserId()))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(log));
    LockRelationOid(log, AccessExclusiveLock);

    const char *column = quote_identifier(NameStr(*PG_GETARG_NAME(1)));
    as_owner(owner_of(log), [&] {
        // The cast has no modifier, as it would cut long keys short instead of refusing them.
        const char *sql =
            psprintf("ALTER TABLE %s ALTER %s TYPE %s[] %s %s USING %s::%s[]", qualified_name(log),
                     column, format_type_with_typemod(type, PG_GETARG_INT32(3)),
                     OidIsValid(collation) ? "COLLATE" : "",
                     OidIsValid(collation) ? generate_collation_name(collation) : "", column,
                     format_type_with_typemod(type, -1));
        with_spi([&] { SPI_execute(sql, false, 0); });
    });
    PG_RETURN_VOID();
}

} // namespace advisory_ingest
