#include "ledger/ledger_setup.h"

#include "ledger/prune.h"
#include "locking/locks.h"
#include "server/catalog.h"
#include "server/scopes.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

// Leaves room for the prefixes and suffixes of the relations' names.
constexpr size_t max_name_bytes = 40;

const char *key_column_name(size_t index) {
    return psprintf("key_%zu", index + 1);
}

// There are no arrays of arrays, so a key column of an array type is logged as a domain over it.
Oid find_array_domain(LedgerName name, size_t index) {
    return GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid,
                           CStringGetDatum(name.of(key_column_name(index))),
                           ObjectIdGetDatum(get_namespace_oid(storage_schema, false)));
}

KeyType loggable_type(LedgerName name, size_t index, KeyType key) {
    if (get_typtype(key.type) == TYPTYPE_PSEUDO || !get_typisdefined(key.type))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("type %s cannot be used in a key",
                       format_type_extended(key.type, -1, FORMAT_TYPE_ALLOW_INVALID)));
    KeyColumn::of(key.type, get_typcollation(key.type));
    if (OidIsValid(get_array_type(key.type)))
        return key;
    execute("CREATE DOMAIN %s AS %s", name.qualified(key_column_name(index)),
            format_type_with_typemod(key.type, key.typmod));
    return {find_array_domain(name, index), -1, key.collation};
}

// The types of the elements of the log's key columns.
Vector<KeyType> elements_of_log(Oid log) {
    Vector<KeyType> key;
    while (HeapTuple row = SearchSysCacheCopyAttName(log, key_column_name(key.size()))) {
        const auto &column = fields_of<FormData_pg_attribute>(row);
        key.push_back({get_element_type(column.atttypid), column.atttypmod, column.attcollation});
    }
    return key;
}

void check_remember(const Interval &remember) {
    const Interval zero{};
    const char *text = value_as_text(IntervalPGetDatum(&remember), INTERVALOID);
    if (DatumGetBool(DirectFunctionCall2(interval_le, IntervalPGetDatum(&remember),
                                         IntervalPGetDatum(&zero))))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"remember\" must be positive, not \"%s\"", text),
                errhint("Pass null to remember keys for ever."));
    if (remember.month < 0)
        ereport(
            ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
            errmsg("argument \"remember\" must not have negative months or years: \"%s\"", text),
            errdetail("Their length varies, so the whole could come to nothing."));
}

// Without a definition, the relations still have the names that they were given.
LedgerDefinition definition_or_names(LedgerName name) {
    LedgerDefinition found = LedgerDefinition::named(name).value_or(LedgerDefinition{name});
    found.pages = name.find("pages");
    found.log = OidIsValid(found.log) ? found.log : name.find("log");
    found.shards = OidIsValid(found.shards) ? found.shards : name.find("shards");
    if (!OidIsValid(found.held) && !name.is_stream() && !found.is_set_to("bounded", "f"))
        found.held = name.find("held");
    return found;
}

} // namespace

Oid lock_name(LedgerName name) {
    locks::acquire(LockId::of_number(LockKind::definition, hash_of(name.of("pages"), 0)));
    AcceptInvalidationMessages();
    return name.find("pages");
}

bool should_create(LedgerName name, bool if_not_exists) {
    if (strlen(name.name) < 1 || strlen(name.name) > max_name_bytes)
        ereport(ERROR, errcode(ERRCODE_INVALID_NAME),
                errmsg("the name of a %s must have 1 to %zu bytes: \"%s\"", name.kind,
                       max_name_bytes, name.name));
    if (!OidIsValid(lock_name(name)))
        return true;
    if (!LedgerDefinition::named(name))
        ereport(ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
                errmsg("%s \"%s\" has tables but no definition", name.kind, name.name),
                errhint("Finish the restore, or call advisory_ingest.drop_%s().", name.kind));
    ereport(if_not_exists ? NOTICE : ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
            errmsg("%s \"%s\" already exists%s", name.kind, name.name,
                   if_not_exists ? ", skipping" : ""));
    return false;
}

bool should_drop(LedgerName name, bool if_exists) {
    const Oid pages = lock_name(name);
    if (!OidIsValid(pages) && if_exists) {
        ereport(NOTICE, errmsg("%s \"%s\" does not exist, skipping", name.kind, name.name));
        return false;
    }
    name.require_owner(pages);
    refuse_to_drop_default(name);
    return true;
}

void refuse_to_drop_default(LedgerName name) {
    if (name.name == default_name && LedgerDefinition::named(name))
        ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                errmsg("the default %s cannot be dropped", name.kind),
                errdetail("It goes only with the extension."));
}

// DDL on the target changes the definition too, under its lock on that table.
LedgerDefinition definition_to_change(LedgerName name) {
    name.require_owner(lock_name(name));
    std::optional<LedgerDefinition> definition = LedgerDefinition::named(name);
    if (definition && OidIsValid(definition->target)) {
        LockRelationOid(definition->target, AccessShareLock);
        definition = LedgerDefinition::named(name);
    }
    if (!definition)
        name.raise_unknown();
    return *definition;
}

const char *KeyType::array_sql() const {
    return psprintf("%s[] %s%s", format_type_with_typemod(type, typmod),
                    OidIsValid(collation) ? "COLLATE " : "",
                    OidIsValid(collation) ? generate_collation_name(collation) : "");
}

LedgerDefinition create_ledger(LedgerName name, std::span<const KeyType> key) {
    if (key.empty() || key.size() > INDEX_MAX_KEYS)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("a key must have 1 to %d columns", INDEX_MAX_KEYS));
    const char *columns = "";
    const char *no_statistics = "";
    for (size_t i = 0; i < key.size(); i++) {
        columns = psprintf("%s, %s %s NOT NULL", columns, key_column_name(i),
                           loggable_type(name, i, key[i]).array_sql());
        no_statistics =
            psprintf("%s, ALTER %s SET STATISTICS 0", no_statistics, key_column_name(i));
    }

    const char *log = name.qualified("log");
    execute("CREATE UNLOGGED TABLE %s (unused timestamptz, CONSTRAINT %s EXCLUDE"
            " USING advisory_ingest_pages (unused WITH OPERATOR(advisory_ingest.&&&))) USING heap",
            name.qualified("pages"), quote_identifier(name.of("pages_idx")));
    execute(
        "CREATE TABLE %s (claimed_at timestamptz NOT NULL, forgotten boolean NOT NULL,"
        " marks bigint[] %s, CONSTRAINT %s EXCLUDE"
        " USING advisory_ingest_log (claimed_at WITH OPERATOR(advisory_ingest.&&&))) USING heap",
        log, columns, quote_identifier(name.of("log_idx")));
    execute("CREATE TRIGGER refuse_update BEFORE UPDATE ON %s"
            " FOR EACH ROW EXECUTE FUNCTION advisory_ingest.refuse_log_update()",
            log);
    execute("ALTER TABLE %s REPLICA IDENTITY FULL, ENABLE ALWAYS TRIGGER refuse_update,"
            " ALTER marks SET STATISTICS 0 %s",
            log, no_statistics);
    return {name, name.find("pages"), name.find("log")};
}

Vector<KeyType> logged_key(const LedgerDefinition &definition) {
    const Vector<KeyType> key = elements_of_log(definition.log);
    for (size_t i = 0; i < key.size(); i++)
        if (OidIsValid(key[i].type) && key[i].type == find_array_domain(definition, i))
            key[i].type = getBaseTypeAndTypmod(key[i].type, &key[i].typmod);
    return key;
}

void change_remember(LedgerDefinition &definition, NullableDatum remember) {
    if (!remember.isnull) {
        if (memcmp(DatumGetPointer(remember.value), &unchanged_interval, sizeof(Interval)) == 0)
            return;
        check_remember(*DatumGetIntervalP(remember.value));
    }
    // Or keys that have expired, but are not removed yet, would be known again. So would a row
    // whose deleter rolls back.
    if (Retention::from(remember).cutoff(0) < Retention::of(definition).cutoff(0))
        with_spi([&] { prune(std::array{definition.log}, IfBusy::wait); });
    definition.set("remember", remember, INTERVALOID);
}

// The log gets an empty index, and the next user starts the tail over for that.
void empty_ledger(const LedgerDefinition &ledger) {
    if (!OidIsValid(ledger.log))
        ledger.raise_unusable("Its key log is missing. Is a restore still running?");
    as_owner(owner_of(ledger.log), [&] { execute("TRUNCATE %s", qualified_name(ledger.log)); });

    // Those who were told that a key is known have their predicate locks here: see ledger.h.
    Relation pages = table_open(ledger.pages, AccessShareLock);
    CheckTableForSerializableConflictIn(pages);
    table_close(pages, NoLock);
}

Vector<Oid> relations_of_ledger(LedgerName name) {
    const LedgerDefinition definition = definition_or_names(name);
    Vector<Oid> relations;
    for (const Oid relation : {name.is_stream() ? InvalidOid : name.find("totals"),
                               OidIsValid(definition.held) ? name.find("holds") : InvalidOid,
                               definition.shards, definition.held, definition.log, definition.pages,
                               name.is_stream() ? name.find("rejects") : InvalidOid})
        if (OidIsValid(relation) && owner_of(relation) == owner_of(definition.pages))
            relations.push_back(relation);
    return relations;
}

void drop_ledger(LedgerName name, DropBehavior behavior) {
    const Vector<KeyType> elements = elements_of_log(definition_or_names(name).log);
    Vector<Oid> tables;
    for (const Oid relation : relations_of_ledger(name))
        if (get_rel_relkind(relation) == RELKIND_VIEW)
            execute("DROP VIEW %s %s", qualified_name(relation), spell(behavior));
        else
            tables.push_back(relation);
    if (!tables.empty())
        execute("DROP TABLE %s %s", comma_list(tables, qualified_name), spell(behavior));
    for (size_t i = 0; i < elements.size(); i++)
        if (OidIsValid(elements[i].type) && elements[i].type == find_array_domain(name, i))
            execute("DROP DOMAIN %s", name.qualified(key_column_name(i)));
}

} // namespace advisory_ingest
