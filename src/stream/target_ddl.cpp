#include "stream/target_ddl.h"

#include "catalog/inheritance.h"
#include "server/catalog.h"
#include "server/list.h"
#include "server/parse_trees.h"
#include "stream/learn.h"
#include "stream/stream_setup.h"

namespace advisory_ingest::stream {

namespace {

// Whoever alters a table need have no right to its streams. The body must run no user's code.
template <typename Body>
void as_superuser(Body body) {
    as_role(BOOTSTRAP_SUPERUSERID, body);
}

Vector<LedgerDefinition> streams_into(std::span<const Oid> tables) {
    Vector<LedgerDefinition> streams;
    for (const Oid table : tables)
        for (const LedgerDefinition &definition : LedgerDefinition::of_table(table))
            if (definition.target == table && OidIsValid(definition.log))
                streams.push_back(definition);
    return streams;
}

bool is_in_key(const LedgerDefinition &stream, std::string_view column) {
    return std::ranges::count(stream.names("key").value_or(Names()), column) > 0;
}

// The settings name columns, because their numbers change in a restore. A null name is for a column
// that is gone.
void replace_column(LedgerDefinition stream, std::string_view old_name, const char *new_name) {
    const List *old_settings = stream.settings;
    if (stream.is_set_to("payload", old_name))
        stream.set("payload", new_name);
    for (const char *setting : {"key", "columns"}) {
        const Names names = stream.names(setting).value_or(Names());
        Vector<const char *> new_names;
        for (const char *name : names)
            if (name != old_name || new_name != nullptr)
                new_names.push_back(name == old_name ? new_name : name);
        if (std::ranges::count(names, old_name) > 0)
            stream.set(setting, new_names);
    }
    if (stream.settings != old_settings)
        as_superuser([&] { stream.store(); });
}

[[noreturn]] void refuse_change(const LedgerDefinition &stream, const char *column, int sqlstate,
                                const char *reason) {
    ereport(ERROR, errcode(sqlstate),
            errmsg("cannot change column \"%s\" because it is in the key of stream \"%s\"", column,
                   stream.name),
            errdetail("%s", reason),
            errhint("Drop the stream, alter the table and create the stream again, in one "
                    "transaction."));
    pg_unreachable();
}

bool belongs_to_superuser(Oid type) {
    HeapTuple row = catalog_row(TYPEOID, type);
    const Oid owner = reinterpret_cast<Form_pg_type>(GETSTRUCT(row))->typowner;
    ReleaseSysCache(row);
    return superuser_arg(owner);
}

// As the log's owner, who may have given its column a type with a cast of their own.
void cast_known_keys(const LedgerDefinition &stream, const AlterTableCmd &change) {
    const Names key = stream.names("key").value_or(Names());
    const Vector<KeyType> logged = logged_key(stream);
    const size_t index = std::ranges::find(key, std::string_view(change.name)) - key.begin();
    if (index >= std::min(key.size(), logged.size()))
        return;
    if (!only_casts(change))
        refuse_change(stream, change.name, ERRCODE_FEATURE_NOT_SUPPORTED,
                      "The stream can only cast the keys that it knows to the new type.");
    const KeyType wanted = key_type_of(stream.target, change.name);
    if (wanted == logged[index])
        return;

    const Oid owner = owner_of(stream.log);
    if (!has_privs_of_role(GetUserId(), owner))
        refuse_change(stream, change.name, ERRCODE_INSUFFICIENT_PRIVILEGE,
                      "Only the stream's owner can cast the keys that it knows.");
    if (!OidIsValid(get_array_type(wanted.type)) || !OidIsValid(get_array_type(logged[index].type)))
        refuse_change(stream, change.name, ERRCODE_FEATURE_NOT_SUPPORTED,
                      "The stream cannot cast its keys from or to an array type.");
    // Whoever owns either type chooses the cast.
    if (superuser_arg(owner) &&
        !(belongs_to_superuser(wanted.type) && belongs_to_superuser(logged[index].type)))
        refuse_change(stream, change.name, ERRCODE_INSUFFICIENT_PRIVILEGE,
                      "A cast of another role's type would run as the stream's owner, who is a "
                      "superuser.");

    LockRelationOid(stream.log, AccessExclusiveLock);
    // The cast has no modifier, as it would cut long keys short instead of refusing them.
    as_owner(owner_of(stream.log), [&] {
        execute("ALTER TABLE %s ALTER key_%zu TYPE %s USING key_%zu::%s[]",
                qualified_name(stream.log), index + 1, wanted.array_sql(), index + 1,
                format_type_with_typemod(wanted.type, -1));
    });
}

void learn_keys_of(Oid child) {
    for (const LedgerDefinition &stream : streams_into(ancestors_of(child)))
        if (may_have_rows(child))
            as_role(owner_of(stream.log), [&] {
                learn_attached_keys(Stream::named(CStringGetTextDatum(stream.name)), child);
            });
}

void follow(const AlterTableCmd &change, const RangeVar *name) {
    const auto table = [&] { return RangeVarGetRelid(name, NoLock, true); };
    if (change.subtype == AT_AlterColumnType)
        for (const LedgerDefinition &stream : streams_into(tables_with_columns_of(table())))
            cast_known_keys(stream, change);
    else if (change.subtype == AT_AttachPartition)
        learn_keys_of(RangeVarGetRelid(castNode(PartitionCmd, change.def)->name, NoLock, true));
    else if (change.subtype == AT_AddInherit)
        learn_keys_of(table());
    else if (change.subtype == AT_EnableRowSecurity)
        for (const LedgerDefinition &stream : streams_into(std::array{table()}))
            as_superuser([&] { hide_as_target_does(stream); });
}

void follow(const RenameStmt &rename) {
    if (rename.renameType != OBJECT_COLUMN && rename.renameType != OBJECT_ATTRIBUTE)
        return;
    const Oid table = RangeVarGetRelid(rename.relation, NoLock, true);
    for (const LedgerDefinition &stream : streams_into(tables_with_columns_of(table)))
        replace_column(stream, rename.subname, rename.newname);
}

void follow_dropped_column(Oid table, const char *column) {
    for (const LedgerDefinition &stream : streams_into(std::array{table})) {
        if (is_in_key(stream, column))
            ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                    errmsg("cannot drop column \"%s\" because it is in the key of stream \"%s\"",
                           column, stream.name),
                    errhint("Drop the stream first, with advisory_ingest.drop_stream()."));
        replace_column(stream, column, nullptr);
    }
}

// The server drops a link with its table, and the stream goes with that link.
void follow_dropped_link(const char *pages_name) {
    const Oid pages = get_relname_relid(pages_name, get_namespace_oid(storage_schema, false));
    for (const LedgerDefinition &stream : LedgerDefinition::of_table(pages))
        if (stream.pages == pages && stream.is_stream()) {
            refuse_to_drop_default(stream);
            ereport(NOTICE, errmsg("dropping stream \"%s\" with its target", stream.name));
            as_superuser([&] { drop_ledger(stream); });
        }
}

} // namespace

void after_command(Node *command) {
    if (IsA(command, RenameStmt))
        follow(*castNode(RenameStmt, command));
    else if (IsA(command, AlterTableStmt))
        for (const ListCell &cell : cells(castNode(AlterTableStmt, command)->cmds))
            follow(*lfirst_node(AlterTableCmd, &cell), castNode(AlterTableStmt, command)->relation);
}

void after_drops(std::span<const DroppedObject> dropped) {
    for (const DroppedObject &object : dropped)
        if (object.type == "table column")
            follow_dropped_column(object.id, object.names[2]);
        else if (object.type == "trigger" && !object.was_named &&
                 strcmp(object.names[0], storage_schema) == 0 &&
                 strcmp(object.names[2], "target") == 0)
            follow_dropped_link(object.names[1]);
}

} // namespace advisory_ingest::stream
