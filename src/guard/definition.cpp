#include "guard/definition.h"

#include "engine/keys.h"
#include "server/catalog.h"
#include "server/list.h"
#include "server/statement.h"

namespace advisory_ingest::guard {

namespace {

constexpr int claim_trigger_arguments = 3;

const char *verdict_trigger_name(const char *claim_trigger) {
    return psprintf("%s_verdict", claim_trigger);
}

void run_ddl(const char *sql) {
    with_spi([&] { SPI_execute(sql, false, 0); });
}

// Calls visit(row of pg_trigger, its fields, the catalog's description).
template <typename Visit>
void for_each_trigger(Oid table, Visit visit) {
    CatalogRows{TriggerRelationId, TriggerRelidNameIndexId, Anum_pg_trigger_tgrelid, table}
        .for_each([&](HeapTuple row, TupleDesc catalog) {
            visit(row, *reinterpret_cast<Form_pg_trigger>(GETSTRUCT(row)), catalog);
        });
}

bool always_fires(const FormData_pg_trigger &trigger) {
    return trigger.tgenabled == TRIGGER_FIRES_ALWAYS && TRIGGER_FOR_INSERT(trigger.tgtype) &&
           TRIGGER_FOR_UPDATE(trigger.tgtype) && trigger.tgattr.dim1 == 0;
}

bool is_in_use(Oid table) {
    Relation relation = table_open(table, NoLock);
    const bool in_use = relation->rd_refcnt > 1;
    table_close(relation, NoLock);
    return in_use;
}

} // namespace

OnDuplicate parse_on_duplicate(const char *word) {
    if (strcmp(word, "skip") == 0)
        return OnDuplicate::skip;
    if (strcmp(word, "error") != 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("invalid value for on_duplicate: \"%s\"", word),
                errhint("Valid values are \"error\" and \"skip\"."));
    return OnDuplicate::error;
}

Oid find_index(Oid table, const char *name) {
    const Oid found = get_relname_relid(name, get_rel_namespace(table));
    return OidIsValid(found) && IndexGetRelation(found, true) == table ? found : InvalidOid;
}

void Definition::write() const {
    const char *target = qualified_name(table);
    const char *claim = quote_identifier(trigger);
    const char *verdict = quote_identifier(verdict_trigger_name(trigger));
    const char *name = quote_literal_cstr(index);
    const char *settings =
        psprintf("%s, '%s', '%s'", name, on_duplicate == OnDuplicate::skip ? "skip" : "error",
                 nulls_distinct ? "nulls distinct" : "nulls not distinct");

    run_ddl(psprintf("CREATE OR REPLACE TRIGGER %s BEFORE INSERT OR UPDATE ON %s FOR EACH ROW"
                     " EXECUTE FUNCTION advisory_ingest.guard_claim(%s)",
                     claim, target, settings));
    run_ddl(psprintf(
        "CREATE OR REPLACE TRIGGER %s AFTER INSERT OR UPDATE ON %s FOR EACH ROW"
        " WHEN (advisory_ingest.guard_needs_verdict(%s::pg_catalog.text, NEW.tableoid, NEW.ctid))"
        " EXECUTE FUNCTION advisory_ingest.guard_verdict(%s)",
        verdict, target, name, name));
    run_ddl(psprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s, ENABLE ALWAYS TRIGGER %s", target,
                     claim, verdict));
}

void Definition::erase() const {
    for (const char *name : {verdict_trigger_name(trigger), trigger})
        run_ddl(psprintf("DROP TRIGGER IF EXISTS %s ON %s", quote_identifier(name),
                         qualified_name(table)));
}

void Definition::forget_progress() const {
    run_ddl(psprintf("COMMENT ON TRIGGER %s ON %s IS NULL", quote_identifier(trigger),
                     qualified_name(table)));
}

bool is_claim_function(Oid function) {
    return get_func_namespace(function) == get_namespace_oid("advisory_ingest", true) &&
           strcmp(get_func_name(function), "guard_claim") == 0;
}

Definition::Triggers Definition::triggers_on(Oid partition) const {
    NameData verdict;
    namestrcpy(&verdict, verdict_trigger_name(trigger));
    Oid first = InvalidOid;
    uint64 version = 0;
    int firing = 0;
    bool is_own_change = false;
    for_each_trigger(partition, [&](HeapTuple row, const FormData_pg_trigger &found, TupleDesc) {
        if (strcmp(NameStr(found.tgname), trigger) == 0)
            first = found.oid;
        else if (strcmp(NameStr(found.tgname), NameStr(verdict)) != 0)
            return;
        firing += always_fires(found) ? 1 : 0;
        const TransactionId writer = HeapTupleHeaderGetRawXmin(row->t_data);
        is_own_change |= TransactionIdIsCurrentTransactionId(writer);
        // The place tells apart the versions that one transaction has written.
        version = hash_of({reinterpret_cast<const char *>(&row->t_self), sizeof row->t_self},
                          hash_combine64(version, writer));
    });
    // A statement further out goes on with the triggers that it found.
    if (firing != 2 || (is_own_change && is_in_use(partition)))
        return {first, std::nullopt};
    return {first, version};
}

Vector<Definition> guards_of(Oid table) {
    Vector<Definition> guards;
    for_each_trigger(table, [&](HeapTuple row, const FormData_pg_trigger &found,
                                TupleDesc catalog) {
        if (OidIsValid(found.tgparentid) || found.tgnargs != claim_trigger_arguments ||
            !is_claim_function(found.tgfoid))
            return;
        bool is_null = false;
        const char *index = VARDATA(
            DatumGetByteaPCopy(heap_getattr(row, Anum_pg_trigger_tgargs, catalog, &is_null)));
        const char *on_duplicate = index + strlen(index) + 1;
        const char *nulls = on_duplicate + strlen(on_duplicate) + 1;
        guards.push_back({table, pstrdup(NameStr(found.tgname)), index,
                          parse_on_duplicate(on_duplicate), strcmp(nulls, "nulls distinct") == 0});
    });
    return guards;
}

std::optional<Definition> guard_on(Oid table, const char *index) {
    for (const Definition &guard : guards_of(table))
        if (strcmp(guard.index, index) == 0)
            return guard;
    return std::nullopt;
}

// Triggers fire in the order of their names, and "~" puts the guard after those that may change the
// key. The number follows from the names so that one schema always dumps to the same text.
const char *unused_trigger_name(Oid table, const char *index) {
    // CREATE OR REPLACE would overwrite a partition's own trigger of that name.
    const List *tables = find_all_inheritors(table, NoLock, nullptr);
    for (uint32 number = hash_combine(string_hash(get_rel_name(table), NAMEDATALEN),
                                      string_hash(index, NAMEDATALEN));
         ; number++) {
        const char *name = psprintf("~guard_%08x", number);
        if (std::ranges::none_of(cells(tables), [&](const ListCell &cell) {
                return OidIsValid(get_trigger_oid(lfirst_oid(&cell), name, true));
            }))
            return name;
    }
}

Vector<Oid> table_and_ancestors(Oid table) {
    Vector<Oid> tables;
    tables.push_back(table);
    while (get_rel_relispartition(tables.back()))
        tables.push_back(get_partition_parent(tables.back(), true));
    return tables;
}

} // namespace advisory_ingest::guard
