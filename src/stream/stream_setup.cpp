#include "stream/stream_setup.h"

#include "server/catalog.h"
#include "stream/inlet_setup.h"
#include "stream/learn.h"

namespace advisory_ingest {

namespace {

void require_either(const LedgerDefinition &stream, const char *setting, const char *first,
                    const char *second) {
    if (!stream.is_set_to(setting, first) && !stream.is_set_to(setting, second))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"%s\" must be '%s' or '%s', not %s", setting, first, second,
                       stream[setting] != nullptr ? quote_literal_cstr(stream[setting]) : "NULL"));
}

const FormData_pg_attribute &column_of(Oid table, const char *name) {
    HeapTuple row = strlen(name) < NAMEDATALEN ? SearchSysCacheCopyAttName(table, name) : nullptr;
    if (row == nullptr || fields_of<FormData_pg_attribute>(row).attnum <= 0)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("column \"%s\" of table %s does not exist", name, qualified_name(table)));
    return fields_of<FormData_pg_attribute>(row);
}

void require_settable(const FormData_pg_attribute &column) {
    if (column.attgenerated != '\0' || column.attidentity == ATTRIBUTE_IDENTITY_ALWAYS)
        ereport(ERROR, errcode(ERRCODE_GENERATED_ALWAYS),
                errmsg("a stream cannot set generated column \"%s\"", NameStr(column.attname)));
}

void check_settings(const LedgerDefinition &stream) {
    require_either(stream, "on_mismatch", "ignore", "error");
    require_either(stream, "on_error", "error", "reject");
    require_either(stream, "on_unknown", "error", "ignore");
    for (const char *setting : {"key", "payload", "columns", "fields"})
        if (stream[setting] != nullptr && !OidIsValid(stream.target))
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("argument \"%s\" needs a target", setting));
    for (const char *name : stream.names("columns").value_or(Names()))
        column_of(stream.target, name);
    for (const FieldPath &field : parse_fields(stream["fields"]))
        require_settable(column_of(stream.target, field.column));
}

void lock_new_target(Oid table, LOCKMODE mode) {
    const char *name = qualified_name(table);
    const char kind = get_rel_relkind(table);
    if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("%s is not a table", name));
    if (!compat::owns_relation(table, GetUserId()))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, name);
    LockRelationOid(table, mode);
    qualified_name(table); // raises if it was dropped meanwhile
    if (get_rel_persistence(table) != RELPERSISTENCE_PERMANENT)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("table %s is temporary or unlogged", name),
                errdetail("It would lose rows whose keys the stream still knows."));
}

Vector<KeyType> key_of_target(const LedgerDefinition &stream) {
    Bitmapset *named = nullptr;
    const auto use = [&](const char *name) {
        const FormData_pg_attribute &column = column_of(stream.target, name);
        if (bms_is_member(column.attnum, named))
            ereport(ERROR, errcode(ERRCODE_DUPLICATE_COLUMN),
                    errmsg("arguments \"key\" and \"payload\" name column \"%s\" twice", name));
        require_settable(column);
        named = bms_add_member(named, column.attnum);
        return key_type_of(stream.target, name);
    };

    Vector<KeyType> key;
    for (const char *name : stream.names("key").value_or(Names()))
        key.push_back(use(name));
    if (key.empty())
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"key\" must list the target's key columns"),
                errhint("For example: key => '{event_id}'."));
    if (const char *payload = stream["payload"])
        if (const Oid type = use(payload).type; type != JSONOID && type != JSONBOID)
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                    errmsg("payload column \"%s\" must be of type json or jsonb", payload));
    return key;
}

// A composite type gives a column for each field.
Vector<KeyType> key_of_type(Oid type) {
    if (get_typtype(type) != TYPTYPE_COMPOSITE)
        return {KeyType::of(type)};
    return mapped(live_columns(lookup_rowtype_tupdesc_copy(type, -1)), [](const auto *field) {
        return KeyType{field->atttypid, field->atttypmod, field->attcollation};
    });
}

void create_rejects_table(const LedgerDefinition &stream) {
    const Oid owner = owner_of(stream.pages);
    if (owner_of(stream.find("rejects")) == owner)
        return;
    execute("CREATE TABLE %s (rejected_at timestamptz NOT NULL, position integer NOT NULL,"
            " key text, payload text, sqlstate text NOT NULL, error text NOT NULL, detail text,"
            " sent_as text, unchecked_sender text)",
            stream.qualified("rejects"));
    execute("ALTER TABLE %s REPLICA IDENTITY FULL, OWNER TO %s", stream.qualified("rejects"),
            quote_identifier(GetUserNameFromId(owner, false)));
}

// Calls lock the target before the log. One that waited for the log would deadlock with whatever
// this transaction goes on to do with the target.
void stop_calls_at_target(const LedgerDefinition &stream) {
    if (const Oid owner = owner_of(stream.target); OidIsValid(owner))
        LockRelationOid(stream.target,
                        has_privs_of_role(GetUserId(), owner) ? ShareLock : AccessShareLock);
}

} // namespace

void create_stream(const LedgerDefinition &wanted, std::optional<Oid> key_type, bool learns) {
    const bool has_target = OidIsValid(wanted.target);
    if (has_target && key_type)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"key_type\" is for streams without a target"),
                errdetail("With a target, the key has the types of its columns."));
    // To learn, it waits for rows that are on their way in, as CREATE INDEX does.
    if (has_target)
        lock_new_target(wanted.target, learns ? ShareLock : AccessShareLock);
    LedgerDefinition stream = create_ledger(
        wanted, has_target ? key_of_target(wanted) : key_of_type(key_type.value_or(TEXTOID)));
    stream.target = wanted.target;
    stream.settings = wanted.settings;
    if (has_target && !learns)
        stream.set("learning", "true");
    store_stream(stream);
    if (!has_target)
        return;
    const Stream &created = Stream::named(CStringGetTextDatum(stream.name));
    if (learns)
        learn_target_keys(created);
}

void retarget_stream(LedgerDefinition stream, Oid table, bool learns) {
    if (!OidIsValid(stream.target))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream \"%s\" has no target table to replace", stream.name));
    const LedgerDefinition before = stream;
    lock_new_target(table, AccessShareLock);
    stream.target = table;
    if (!std::ranges::equal(key_of_target(stream), logged_key(stream)))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("the key of table %s differs from that of stream \"%s\"",
                       qualified_name(table), stream.name),
                errdetail("Its columns must have the same types and collations."));

    // In the order in which a statement on an inlet takes its locks.
    match_inlets_to_target(stream);
    stop_calls_at_target(before);
    execute("DROP TRIGGER target ON %s", qualified_name(stream.pages));
    if (learns)
        stream.set("learning", nullptr);
    store_stream(stream);
    Stream::named(CStringGetTextDatum(stream.name)); // raises if it could take no calls
    execute("SELECT advisory_ingest.grant_new_target(%s, '%u')", quote_literal_cstr(stream.name),
            before.target);
    if (learns)
        learn_keys_of(table, stream);
}

void store_stream(const LedgerDefinition &stream) {
    check_settings(stream);
    if (stream.is_set_to("on_error", "reject"))
        create_rejects_table(stream);
    copy_row_security(stream);
    stream.store();
}

void reset_stream(const LedgerDefinition &stream) {
    stop_calls_at_target(stream);
    empty_ledger(stream);
}

void drop_stream(LedgerName name) {
    if (const std::optional<LedgerDefinition> stream = LedgerDefinition::named(name)) {
        drop_inlets(*stream);
        stop_calls_at_target(*stream);
    }
    drop_ledger(name);
}

KeyType key_type_of(Oid table, const char *column) {
    const FormData_pg_attribute &form = column_of(table, column);
    KeyType key{form.atttypid, form.atttypmod, form.attcollation};
    key.type = getBaseTypeAndTypmod(key.type, &key.typmod);
    return key;
}

void update_rejects_table(const LedgerDefinition &stream) {
    if (const Oid table = stream.find("rejects"); get_rel_relkind(table) == RELKIND_RELATION &&
                                                  owner_of(table) == owner_of(stream.pages) &&
                                                  get_attnum(table, "sent_as") == InvalidAttrNumber)
        execute("ALTER TABLE %s ADD sent_as text, ADD unchecked_sender text",
                qualified_name(table));
}

void copy_row_security(const LedgerDefinition &stream) {
    const auto has_row_security = [](Oid table) {
        return class_field(table, &FormData_pg_class::relrowsecurity).value_or(false);
    };
    if (has_row_security(stream.target))
        for (const Oid table : {stream.log, stream.find("rejects")})
            if (owner_of(table) == owner_of(stream.pages) && !has_row_security(table) &&
                get_rel_relkind(table) == RELKIND_RELATION)
                execute("ALTER TABLE %s ENABLE ROW LEVEL SECURITY", qualified_name(table));
}

} // namespace advisory_ingest
