#include "stream/target_ddl.h"

#include "catalog/inheritance.h"
#include "server/catalog.h"
#include "server/neighbours.h"
#include "server/parse_trees.h"
#include "stream/inlet_setup.h"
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

// The settings name columns, because their numbers change in a restore. A null name is for a column
// that is gone.
void replace_column(LedgerDefinition stream, std::string_view old_name, const char *new_name) {
    const Names old_settings = stream.settings;
    if (stream.is_set_to("payload", old_name))
        stream.set("payload", new_name);
    for (const char *setting : {"key", "columns"}) {
        const Names names = stream.names(setting).value_or(Names());
        Vector<const char *> new_names;
        for (const char *name : names)
            if (name != old_name || new_name != nullptr)
                new_names.push_back(name == old_name ? new_name : name);
        if (contains(names, old_name))
            stream.set(setting, new_names);
    }
    const Vector<FieldPath> paths = parse_fields(stream["fields"]);
    if (contains(paths, old_name, &FieldPath::column)) {
        Vector<FieldPath> new_paths;
        for (const auto &[column, text, path] : paths)
            if (column != old_name || new_name != nullptr)
                new_paths.push_back({column == old_name ? new_name : column, text, path});
        stream.set("fields", spell_fields(new_paths));
    }
    if (stream.settings.data() != old_settings.data())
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
}

bool belongs_to_superuser(Oid type) {
    return superuser_arg(catalog_field(TYPEOID, type, &FormData_pg_type::typowner).value_or(0));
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
    // The cast has no modifier, as it would cut long keys short instead of refusing them. From 18
    // on, the server cannot carry NOT NULL over if that is newer than the transaction's snapshot.
    const char *column = psprintf("key_%zu", index + 1);
    as_owner(owner_of(stream.log), [&] {
        execute("ALTER TABLE %s ALTER %s DROP NOT NULL, ALTER %s TYPE %s USING %s::%s[], ALTER %s "
                "SET NOT NULL",
                qualified_name(stream.log), column, column, wanted.array_sql(), column,
                format_type_with_typemod(wanted.type, -1), column);
    });
}

// Citus takes every query within ALTER TABLE for the check of a constraint, and returns no rows.
void refuse_to_attach_in_citus(Oid parent, const LedgerDefinition &stream) {
    if (is_citus_table(parent))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("stream \"%s\" cannot learn the keys of a table that is attached to Citus "
                       "table \"%s\"",
                       stream.name, get_rel_name(parent)),
                errhint("Make the partition with CREATE TABLE ... PARTITION OF."));
}

void follow(const AlterTableCmd &change, Oid table) {
    if (change.subtype == AT_AlterColumnType) {
        for (const LedgerDefinition &stream : streams_into(tables_with_columns_of(table)))
            cast_known_keys(stream, change);
    } else if (change.subtype == AT_AttachPartition) {
        Vector<Oid> tables = ancestors_of(table);
        tables.push_back(table);
        for (const LedgerDefinition &stream : streams_into(tables)) {
            refuse_to_attach_in_citus(table, stream);
            learn_keys_of(attached_partition(table, change), stream);
        }
    } else if (change.subtype == AT_AddInherit) {
        for (const LedgerDefinition &stream : streams_into(ancestors_of(table)))
            learn_keys_of(table, stream);
    } else if (change.subtype == AT_EnableRowSecurity) {
        for (const LedgerDefinition &stream : streams_into(std::array{table}))
            as_superuser([&] { copy_row_security(stream); });
    }
}

bool renames_column(Node *command) {
    return IsA(command, RenameStmt) && contains(std::array{OBJECT_COLUMN, OBJECT_ATTRIBUTE},
                                                castNode(RenameStmt, command)->renameType);
}

bool changes_columns(Node *command) {
    return has_action(command,
                      {AT_AddColumn, AT_DropColumn, AT_AlterColumnType, AT_DropExpression});
}

// For what does no harm if the name means another table by now.
Vector<LedgerDefinition> streams_by_name(const RangeVar *name) {
    const Oid table = RangeVarGetRelid(name, NoLock, true);
    const Oid owner = owner_of(table);
    return OidIsValid(owner) && has_privs_of_role(GetUserId(), owner)
               ? streams_into(tables_with_columns_of(table))
               : Vector<LedgerDefinition>();
}

void follow_dropped_column(Oid table, const char *column) {
    for (const LedgerDefinition &stream : streams_into(std::array{table})) {
        if (contains(stream.names("key").value_or(Names()), std::string_view(column)))
            ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                    errmsg("cannot drop column \"%s\" because it is in the key of stream \"%s\"",
                           column, stream.name),
                    errhint("Drop the stream first, with advisory_ingest.drop_stream()."));
        replace_column(stream, column, nullptr);
        match_inlets_to_target(stream);
    }
}

constexpr const char *hint_to_convert =
    "Drop the stream, convert the table and create the stream again, in one transaction.";

// Citus converts a table by copying it, dropping it with CASCADE and renaming the copy.
void refuse_conversion(const DropStmt &command, const RangeVar *table) {
    if (command.behavior != DROP_CASCADE || !may_come_from_citus(&command))
        return;
    for (const LedgerDefinition &stream : streams_by_name(table))
        ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                errmsg("cannot drop table \"%s\" here because it is the target of stream \"%s\"",
                       table->relname, stream.name),
                errdetail("Citus replaces a table that it converts, and the stream would be lost."),
                errhint("%s", hint_to_convert));
}

// Citus takes over a local table by adding a shard's number to its name and making a new table in
// its place. A stream would keep to the shard, which loses its sequences and can be replaced.
void refuse_takeover(const RenameStmt &command) {
    const std::string_view name = command.newname;
    const size_t last_word = name.find_last_not_of("0123456789");
    if (last_word >= name.size() - 1 || name[last_word] != '_' || !may_come_from_citus(&command))
        return;
    const Oid table = RangeVarGetRelid(command.relation, NoLock, true);
    if (!OidIsValid(table) || !compat::owns_relation(table, GetUserId()))
        return;
    const auto refuse = [&](const char *stream) {
        ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                errmsg("cannot rename table \"%s\" to \"%s\" here because stream \"%s\" uses it",
                       command.relation->relname, command.newname, stream),
                errdetail("Citus makes a shard of a local table in this way."),
                errhint("%s", hint_to_convert));
    };
    if (const std::optional<InletDefinition> inlet = InletDefinition::find(table))
        refuse(inlet->stream);
    for (const LedgerDefinition &ledger : LedgerDefinition::of_table(table))
        if (ledger.is_stream())
            refuse(ledger.name);
}

// The server drops a link with its table. A stream goes with its target.
void follow_dropped_link(Oid pages, std::string_view link) {
    for (const LedgerDefinition &ledger : LedgerDefinition::of_table(pages)) {
        refuse_to_drop_default(ledger);
        if (ledger.pages == pages && link == "target") {
            ereport(NOTICE, errmsg("dropping stream \"%s\" with its target", ledger.name));
            as_superuser([&] { drop_stream(ledger); });
        }
    }
}

} // namespace

void before_command(Node *command) {
    const auto lock_inlets_of = [](const RangeVar *table) {
        std::ranges::for_each(streams_by_name(table), lock_inlets);
    };
    if (renames_column(command))
        lock_inlets_of(castNode(RenameStmt, command)->relation);
    else if (IsA(command, RenameStmt) && castNode(RenameStmt, command)->renameType == OBJECT_TABLE)
        refuse_takeover(*castNode(RenameStmt, command));
    else if (changes_columns(command))
        lock_inlets_of(castNode(AlterTableStmt, command)->relation);
    else if (IsA(command, DropStmt) && castNode(DropStmt, command)->removeType == OBJECT_TABLE)
        for (List *name : items<List>(castNode(DropStmt, command)->objects)) {
            refuse_conversion(*castNode(DropStmt, command), makeRangeVarFromNameList(name));
            lock_inlets_of(makeRangeVarFromNameList(name));
        }
}

void after_command(Node *command) {
    if (renames_column(command)) {
        const RenameStmt &rename = *castNode(RenameStmt, command);
        for (const LedgerDefinition &stream :
             streams_into(tables_with_columns_of(altered_object(command)))) {
            replace_column(stream, rename.subname, rename.newname);
            rename_in_inlets(stream, rename.subname, rename.newname);
        }
    }
    if (has_action(command,
                   {AT_AlterColumnType, AT_AttachPartition, AT_AddInherit, AT_EnableRowSecurity}))
        for (const Oid table = altered_object(command);
             const AlterTableCmd *change : actions_of(command))
            follow(*change, table);
    if (changes_columns(command))
        for (const LedgerDefinition &stream :
             streams_by_name(castNode(AlterTableStmt, command)->relation))
            match_inlets_to_target(stream);
}

void after_drops(std::span<const DroppedObject> dropped) {
    for (const DroppedObject &object : dropped)
        if (object.type == "table column")
            follow_dropped_column(object.id, object.names[2]);
        else if (object.type == "trigger" && !object.was_named &&
                 strcmp(object.names[0], storage_schema) == 0)
            follow_dropped_link(object.table(), object.names[2]);
}

} // namespace advisory_ingest::stream
