#include "guard/guard_setup.h"

#include "catalog/indexes.h"
#include "keys/arguments.h"
#include "probe/keyed_table.h"
#include "server/catalog.h"
#include "server/neighbours.h"
#include "server/rights.h"
#include "server/statement.h"

namespace advisory_ingest::guard {

namespace {

// Creates the triggers, or replaces them.
void write_triggers(const GuardDefinition &guard) {
    const char *table = qualified_name(guard.table);
    const char *first = quote_identifier(guard.trigger_names()[0]);
    const char *second = quote_identifier(guard.trigger_names()[1]);
    const char *name = quote_literal_cstr(guard.index);

    execute("CREATE OR REPLACE TRIGGER %s BEFORE INSERT OR UPDATE ON %s FOR EACH ROW"
            " EXECUTE FUNCTION advisory_ingest.guard_claim(%s, '%s', '%s')",
            first, table, name, guard.on_duplicate(),
            guard.nulls_distinct ? "nulls distinct" : "nulls not distinct");
    execute(
        "CREATE OR REPLACE TRIGGER %s AFTER INSERT OR UPDATE ON %s FOR EACH ROW"
        " WHEN (advisory_ingest.guard_needs_verdict(%s::pg_catalog.text, NEW.tableoid, NEW.ctid))"
        " EXECUTE FUNCTION advisory_ingest.guard_verdict(%s)",
        second, table, name, name);
    execute("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s, ENABLE ALWAYS TRIGGER %s", table, first,
            second);
}

// Triggers fire in the order of their names, and "~" puts the guard after those that may change the
// key. The number follows from the names so that one schema always dumps to the same text. No other
// trigger has it, since any table may become a partition and get this one's.
const char *unused_trigger_name(Oid table, const char *index) {
    const char *names = psprintf("%s %s", qualified_name(table), index);
    for (uint32 number = string_hash(names, strlen(names) + 1);; number++) {
        const char *name = psprintf("~guard_%08x", number);
        if (run_on_latest(GetUserId(), psprintf("SELECT FROM pg_trigger WHERE tgname = '%s'", name),
                          {}) == 0)
            return name;
    }
}

// The default lock on the index holds off a rename.
Oid lock_own_table(Oid index, LOCKMODE mode, LOCKMODE index_mode = ShareUpdateExclusiveLock) {
    const Oid table = table_of_index(index);
    require_owner(table);
    LockRelationOid(table, mode);
    LockRelationOid(index, index_mode);
    return table_of_index(index);
}

void check_guardable(const GuardDefinition &guard, Oid index_id) {
    Relation table = table_open(guard.table, NoLock);
    Relation index = index_open(index_id, NoLock);
    if (has_inheritance_children(guard.table))
        raise_inheritance(guard.index);
    require_own_rows(guard.table, "a guard");
    if (!index->rd_index->indisvalid)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("index \"%s\" is not valid", guard.index),
                errhint("Reindex it, or attach an index for each partition."));
    if (index->rd_index->indisunique)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("index \"%s\" is unique, and needs no guard", guard.index));
    // These raise what a writer would. Planning an expression can run the owner's functions.
    create<KeyedTable>(*create<Dependencies>(), guard.table, index_id);
    as_role(table->rd_rel->relowner,
            [&] { KeyExpressions::as_defined(index, table).before_storing(table); });
    index_close(index, NoLock);
    table_close(table, NoLock);
}

} // namespace

void raise_inheritance(const char *guard) {
    ereport(
        ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
        errmsg("guard \"%s\" cannot cover inheritance children", guard),
        errdetail("An index has no entries for the rows of a child or of a hypertable's chunk."),
        errhint("Send the rows through a stream: see advisory_ingest.create_stream()."));
}

SQL_FUNCTION(advisory_ingest_guard_unique) {
    const Oid index = required_oid(fcinfo, 0, "index");
    const std::string_view word = required_string(fcinfo, 1, "on_duplicate");
    if (word != "skip" && word != "error")
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("invalid value for on_duplicate: \"%s\"", word.data()),
                errhint("Valid values are \"error\" and \"skip\"."));
    const bool nulls_distinct = DatumGetBool(required_argument(fcinfo, 2, "nulls_distinct"));
    const Oid table = lock_own_table(index, ShareRowExclusiveLock);
    const char *name = get_rel_name(index);
    const std::optional<GuardDefinition> existing = guard_on(table, name);
    const GuardDefinition guard{table,
                                existing ? existing->trigger : unused_trigger_name(table, name),
                                name, word == "skip", nulls_distinct};
    check_guardable(guard, index);
    write_triggers(guard);
    // More rows may now count as equal, or the triggers may have been off.
    guard.forget_clean_up();
    PG_RETURN_VOID();
}

SQL_FUNCTION(advisory_ingest_drop_guard) {
    const Oid index = required_oid(fcinfo, 0, "index");
    const bool if_exists = DatumGetBool(required_argument(fcinfo, 1, "if_exists"));
    const Oid table = lock_own_table(index, AccessShareLock);
    const std::optional<GuardDefinition> guard = guard_on(table, get_rel_name(index));
    if (!guard) {
        ereport(if_exists ? NOTICE : ERROR, errcode(if_exists ? 0 : ERRCODE_UNDEFINED_OBJECT),
                errmsg("index \"%s\" has no guard%s", get_rel_name(index),
                       if_exists ? ", skipping" : ""));
        PG_RETURN_VOID();
    }
    for (const char *name : guard->trigger_names())
        execute("DROP TRIGGER IF EXISTS %s ON %s", quote_identifier(name), qualified_name(table));
    PG_RETURN_VOID();
}

SQL_FUNCTION(advisory_ingest_map_guard) {
    const Oid index = required_oid(fcinfo, 0, "index");
    const Oid table = lock_own_table(index, RowExclusiveLock, AccessShareLock);
    PreventCommandDuringRecovery("map_guard()");
    const char *name = get_rel_name(index);
    if (!guard_on(table, name))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index \"%s\" has no guard", name));
    const KeyedTable guarded(*create<Dependencies>(), table, index);
    guarded.lock_map();
    PG_RETURN_INT32(static_cast<int32>(guarded.fill_map()));
}

// Null if the guard is broken or locked. It keeps no lock, and waits for none. It runs as the
// owner, since planning the key can run the owner's code; an error there must not fail the view of
// all guards.
SQL_FUNCTION(advisory_ingest_count_unmapped) {
    const Oid index = required_oid(fcinfo, 0, "index");
    const Oid table = IndexGetRelation(index, true);
    const char *name = get_rel_name(index);
    if (name == nullptr || !OidIsValid(table) || !guard_on(table, name))
        PG_RETURN_NULL();
    if (get_rel_relkind(table) != RELKIND_PARTITIONED_TABLE)
        PG_RETURN_INT64(0);
    std::optional<size_t> count;
    const auto read = [&] {
        set_locally("lock_timeout", "1ms");
        LockRelationOid(table, AccessShareLock);
        count = KeyedTable(*create<Dependencies>(), table, index).count_unmapped();
    };
    in_subtransaction([](int sqlstate) { return sqlstate != ERRCODE_QUERY_CANCELED; },
                      [&] {
                          as_role(owner_of(table), read);
                          return false;
                      });
    fcinfo->isnull = !count;
    return UInt64GetDatum(count.value_or(0));
}

void rename_index_of(GuardDefinition guard, const char *name) {
    const auto triggers = guard.trigger_names();
    Vector<const char *> disablings;
    for (const Oid table : table_and_partitions(guard.table, ShareRowExclusiveLock)) {
        const auto enabled = guard.triggers_on(table).enabled;
        for (size_t i = 0; i < triggers.size(); i++)
            if (enabled[i] == TRIGGER_DISABLED || enabled[i] == TRIGGER_FIRES_ON_REPLICA)
                disablings.push_back(
                    psprintf("ALTER TABLE ONLY %s %s TRIGGER %s", qualified_name(table),
                             enabled[i] == TRIGGER_DISABLED ? "DISABLE" : "ENABLE REPLICA",
                             quote_identifier(triggers[i])));
    }
    guard.index = name;
    write_triggers(guard);
    for (const char *disabling : disablings)
        execute("%s", disabling);
}

} // namespace advisory_ingest::guard
