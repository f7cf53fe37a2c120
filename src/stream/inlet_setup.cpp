#include "stream/inlet_setup.h"

#include "server/catalog.h"
#include "server/scopes.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

struct Column {
    std::string_view name;
    const char *type;

    const char *quoted() const { return quote_identifier(name.data()); }
    const char *absent() const {
        return psprintf("advisory_ingest.absent(NULL::%s, %s)", type,
                        quote_literal_cstr(name.data()));
    }
};

// Those that COPY takes. A domain's checks are left to the stream, which can set a bad row aside.
Vector<Column> columns_of(Oid relation) {
    Relation table = table_open(relation, AccessShareLock);
    Vector<Column> columns;
    for (const auto *form : live_columns(RelationGetDescr(table)))
        if (form->attgenerated == '\0') {
            int32 typmod = form->atttypmod;
            const Oid type = getBaseTypeAndTypmod(form->atttypid, &typmod);
            columns.push_back(
                {pstrdup(NameStr(form->attname)), format_type_with_typemod(type, typmod)});
        }
    table_close(table, NoLock);
    return columns;
}

// Senders count on the order too, so a column that is out of place is added anew.
void match_columns(Oid inlet, Oid target) {
    const Vector<Column> wanted = columns_of(target);
    Vector<const char *> changes;
    const Column *next = wanted.begin();
    for (const Column &present : columns_of(inlet)) {
        if (next == wanted.end() || next->name != present.name) {
            changes.push_back(psprintf("DROP %s", present.quoted()));
            continue;
        }
        if (strcmp(next->type, present.type) != 0)
            changes.push_back(psprintf(
                "ALTER %s DROP DEFAULT, ALTER %s TYPE %s, ALTER %s SET DEFAULT %s", next->quoted(),
                next->quoted(), next->type, next->quoted(), next->absent()));
        next++;
    }
    for (; next != wanted.end(); next++)
        changes.push_back(
            psprintf("ADD %s %s DEFAULT %s", next->quoted(), next->type, next->absent()));
    if (!changes.empty())
        execute("ALTER FOREIGN TABLE %s %s", qualified_name(inlet),
                comma_list(changes, std::identity()));
}

// As the owner, whose checks on an inlet the change can run.
template <typename Change>
void change_each(const LedgerDefinition &stream, Change change) {
    for (const InletDefinition &inlet : InletDefinition::of_stream(stream))
        if (!inlet.is_raw)
            as_role(owner_of(stream.pages), [&] { change(inlet.table); });
}

} // namespace

Oid create_inlet(RangeVar *name, const LedgerDefinition &stream, bool is_raw) {
    if (!OidIsValid(stream.target))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream \"%s\" has no target table", stream.name));
    const Oid schema = RangeVarGetCreationNamespace(name);
    const char *qualified = quote_qualified_identifier(get_namespace_name(schema), name->relname);
    with_fixed_search_path([&] {
        execute("CREATE FOREIGN TABLE %s (%s) SERVER %s OPTIONS (stream %s, raw '%s')", qualified,
                is_raw ? "line text" : "", inlet_server, quote_literal_cstr(stream.name),
                is_raw ? "true" : "false");
        if (!is_raw)
            match_columns(get_relname_relid(name->relname, schema), stream.target);
        execute("ALTER FOREIGN TABLE %s OWNER TO %s", qualified,
                quote_identifier(GetUserNameFromId(owner_of(stream.pages), false)));
        execute("SELECT advisory_ingest.grant_inlets(%s)", quote_literal_cstr(stream.name));
    });
    return get_relname_relid(name->relname, schema);
}

void lock_inlets(const LedgerDefinition &stream) {
    for (const InletDefinition &inlet : InletDefinition::of_stream(stream))
        LockRelationOid(inlet.table, AccessExclusiveLock);
}

void rename_in_inlets(const LedgerDefinition &stream, const char *old_name, const char *new_name) {
    change_each(stream, [&](Oid inlet) {
        for (Column column : columns_of(inlet)) {
            if (column.name != old_name)
                continue;
            const char *table = qualified_name(inlet);
            execute("ALTER FOREIGN TABLE %s RENAME %s TO %s", table, column.quoted(),
                    quote_identifier(new_name));
            column.name = new_name;
            execute("ALTER FOREIGN TABLE %s ALTER %s SET DEFAULT %s", table, column.quoted(),
                    column.absent());
        }
    });
}

void match_inlets_to_target(const LedgerDefinition &stream) {
    change_each(stream, [&](Oid inlet) { match_columns(inlet, stream.target); });
}

void drop_inlets(const LedgerDefinition &stream) {
    for (const InletDefinition &inlet : InletDefinition::of_stream(stream))
        execute("DROP FOREIGN TABLE %s", qualified_name(inlet.table));
}

} // namespace advisory_ingest
