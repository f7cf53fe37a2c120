// The SQL functions that serve every ledger, a stream's or a counter's.
#include "keys/arguments.h"
#include "ledger/erasure.h"
#include "ledger/prune.h"
#include "ledger/rebuild.h"
#include "server/catalog.h"
#include "server/result.h"
#include "server/rights.h"
#include "server/statement.h"
#include "server/table_scan.h"

namespace advisory_ingest {

namespace {

bool is_damage(int sqlstate) {
    return sqlstate == ERRCODE_INDEX_CORRUPTED || sqlstate == ERRCODE_DATA_CORRUPTED;
}

// Calls raise an error otherwise, which names the cause.
bool has_fit_tables(const LedgerDefinition &ledger) {
    const auto is_unfit = [](Oid table) {
        return get_rel_relkind(table) == RELKIND_FOREIGN_TABLE ||
               class_field(table, &FormData_pg_class::relpersistence) == RELPERSISTENCE_UNLOGGED;
    };
    return ledger.has_all_links() && owner_of(ledger.log) == owner_of(ledger.pages) &&
           !is_unfit(ledger.log) &&
           std::ranges::none_of(table_and_partitions(ledger.target, NoLock), is_unfit);
}

// One damaged index must not take the view of all ledgers with it.
const char *state_of(const LedgerDefinition &ledger, Relation log, Oid runs, Oid pages) {
    const std::optional<KeyShape> shape = try_shape_of_log(log);
    if (!shape || get_rel_name(runs) == nullptr || get_rel_name(pages) == nullptr ||
        !has_fit_tables(ledger))
        return "unusable";
    const char *state = ledger["learning"] != nullptr ? "learning" : "ready";
    if (RecoveryInProgress())
        return state;
    const ErrorData *damage = in_subtransaction(is_damage, [&] {
        const LedgerIndex index(log, *shape, index_source(log, *shape), runs, pages);
        // The first use of a short log costs no more than that of any log after a crash.
        if (index.are_runs_started() && index.is_rebuilding())
            state = "rebuilding";
        else if (!index.are_runs_started() &&
                 std::cmp_greater_equal(RelationGetNumberOfBlocks(log), seal_after))
            state = "rebuilds on first use";
        index.close();
        return true;
    });
    return damage != nullptr ? "damaged" : state;
}

const char *find_problem(const LedgerStorage &storage) {
    uint64 missing = 0;
    const ErrorData *damage = in_subtransaction(is_damage, [&] {
        with_index(storage, [&](LedgerIndex &index) { missing = count_missing_entries(index); });
        return true;
    });
    if (damage == nullptr && missing == 0)
        return nullptr;
    const char *problem =
        damage != nullptr
            ? damage->message
            : psprintf("the index of key log \"%s\" lacks " UINT64_FORMAT " of the logged keys",
                       get_rel_name(storage.log), missing);
    return psprintf("%s; to repair the index, run: REINDEX INDEX %s; REINDEX INDEX %s", problem,
                    qualified_name(storage.log_index), qualified_name(storage.pages.index));
}

// Keeps no lock, so that one query can check any number of ledgers. An index is not transactional,
// so the rollback loses nothing.
const char *find_problem(LedgerName name) {
    const char *problem = nullptr;
    in_subtransaction([](int) { return false; },
                      [&] {
                          const LedgerDefinition definition = LedgerDefinition::read_locked(
                              name, *create<Dependencies>(), [](const LedgerDefinition &found) {
                                  LockRelationOid(found.log, RowExclusiveLock);
                              });
                          problem = find_problem(LedgerStorage::cached_for(definition.log));
                          return false;
                      });
    return problem;
}

bool has_right(Oid table, AclMode any_of) {
    bool is_missing = false;
    return pg_class_aclcheck_ext(table, GetUserId(), any_of, &is_missing) == ACLCHECK_OK;
}

// Nothing for a role that has nothing to do with it.
std::optional<LedgerDefinition> definition_to_show(LedgerName name) {
    const std::optional<LedgerDefinition> definition = LedgerDefinition::named(name);
    return definition && (has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS) ||
                          has_right(definition->pages, ACL_INSERT | ACL_SELECT))
               ? definition
               : std::nullopt;
}

// Calls use() with the relations locked, unless that would mean a wait. Keeps no lock.
template <typename Use>
bool try_with_locks(std::span<const Oid> relations, Use use) {
    size_t locked = 0;
    while (locked < relations.size() &&
           ConditionalLockRelationOid(relations[locked], AccessShareLock))
        locked++;
    if (locked == relations.size())
        use();
    for (const Oid relation : relations.first(locked))
        UnlockRelationOid(relation, AccessShareLock);
    return locked == relations.size();
}

// Calls one of the server's functions for sizes. Null while any part of the table is locked.
Field size_of(Oid table, Oid function) {
    Vector<Oid> parts;
    for (const Oid heap :
         {table, class_field(table, &FormData_pg_class::reltoastrelid).value_or(0)})
        if (OidIsValid(heap)) {
            parts.push_back(heap);
            parts.append(mapped(indexes_of(heap).all(), &FormData_pg_index::indexrelid));
        }
    Field size;
    try_with_locks(parts, [&] {
        if (get_rel_name(table) != nullptr)
            size = OidFunctionCall1(function, ObjectIdGetDatum(table));
    });
    return size;
}

Field index_size(const LedgerDefinition &definition) {
    const Field runs = size_of(definition.log, F_PG_INDEXES_SIZE);
    const Field tail = size_of(definition.pages, F_PG_INDEXES_SIZE);
    return runs && tail ? Field(Int64GetDatum(DatumGetInt64(*runs) + DatumGetInt64(*tail)))
                        : std::nullopt;
}

// The second function has this connection's counts that it has not reported yet.
Datum statistic(Oid index, Oid reported, Oid pending) {
    return Int64GetDatum(DatumGetInt64(OidFunctionCall1(reported, ObjectIdGetDatum(index))) +
                         DatumGetInt64(OidFunctionCall1(pending, ObjectIdGetDatum(index))));
}

} // namespace

SQL_FUNCTION(ledger_prune_all) {
    PreventCommandIfReadOnly("prune()");
    as_procedure(fcinfo, [] {
        Vector<Oid> logs;
        for (const LedgerDefinition &definition : LedgerDefinition::all())
            logs.push_back(definition.log);
        prune(logs, IfBusy::skip);
        std::ranges::for_each(logs, erase_forgotten_keys);
    });
    PG_RETURN_VOID();
}

SQL_FUNCTION(ledger_verify) {
    const char *name = required_string(fcinfo, 0, "name");
    PreventCommandDuringRecovery("verify()");
    const ResultRows rows(fcinfo, MAT_SRF_USE_EXPECTED_DESC);

    bool exists = false;
    bool allowed = false;
    for (const char *kind : {"stream", "counter"}) {
        const std::optional<LedgerDefinition> definition = LedgerDefinition::named({kind, name});
        exists |= definition.has_value();
        if (!definition || !has_right(definition->pages, ACL_INSERT))
            continue;
        allowed = true;
        if (const char *problem = find_problem(*definition))
            rows.add({text_field(psprintf("%s \"%s\": %s", kind, name, problem))});
    }
    if (!exists)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("there is no stream or counter named \"%s\"", name));
    if (!allowed)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for stream or counter \"%s\"", name));
    PG_RETURN_VOID();
}

SQL_FUNCTION(ledger_layout) {
    PreventCommandDuringRecovery("ledger_layout()");
    const Oid log = PG_GETARG_OID(0);
    if (!LedgerDefinition::of_log(log))
        PG_RETURN_NULL();
    require_owner(log);
    Relation index = index_open(LedgerStorage::cached_for(log).log_index, NoLock);
    const RunStore runs(index);
    index_close(index, NoLock);
    const Directory &directory = runs.directory();
    if (directory.state == IndexState::empty)
        PG_RETURN_NULL();

    constexpr std::array phases{"none", "survey", "copy", "purge"};
    const uint64 unsealed = directory.open_blocks.size() + directory.sealing_blocks.size();
    return single_row(
        fcinfo,
        {UInt64GetDatum(directory.run_count), UInt64GetDatum(entries_of(directory.runs())),
         UInt64GetDatum(unsealed), text_field(phases[static_cast<size_t>(directory.seal_phase)]),
         BoolGetDatum(directory.merge.exists()), UInt64GetDatum(directory.epoch),
         UInt64GetDatum(directory.merge_count), UInt64GetDatum(directory.drop_count)});
}

// Keeps no lock and waits for none, so that a view can show any number of ledgers at any time.
SQL_FUNCTION(ledger_status) {
    const ResultRows rows(fcinfo);
    const std::optional<LedgerDefinition> definition = definition_to_show(
        {required_string(fcinfo, 0, "kind"), required_string(fcinfo, 1, "name")});
    if (!definition)
        PG_RETURN_VOID();

    const Oid index = LedgerPages::index_of(definition->pages);
    const Oid runs = index_of_log(definition->log);
    const char *state = "unusable";
    const auto read_state = [&] {
        if (Relation log = try_relation_open(definition->log, NoLock)) {
            state = state_of(*definition, log, runs, index);
            relation_close(log, NoLock);
        }
    };
    if (!try_with_locks(std::array{definition->log, runs, index}, read_state))
        state = "locked";
    rows.add({ObjectIdGetDatum(owner_of(definition->pages)), text_field(state),
              size_of(definition->log, F_PG_TABLE_SIZE), index_size(*definition),
              size_of(definition->shards, F_PG_TOTAL_RELATION_SIZE),
              statistic(index, F_PG_STAT_GET_TUPLES_RETURNED, F_PG_STAT_GET_XACT_TUPLES_RETURNED),
              statistic(index, F_PG_STAT_GET_TUPLES_FETCHED, F_PG_STAT_GET_XACT_TUPLES_FETCHED)});
    PG_RETURN_VOID();
}

// Likewise, and null while the table is locked.
SQL_FUNCTION(ledger_count_rejects) {
    const std::optional<LedgerDefinition> stream =
        definition_to_show({"stream", required_string(fcinfo, 0, "stream")});
    if (!stream)
        PG_RETURN_NULL();
    const Oid rejects = stream->find("rejects");
    int64 count = 0;
    fcinfo->isnull = OidIsValid(rejects) && !try_with_locks(std::array{rejects}, [&] {
                         Relation table = try_relation_open(rejects, NoLock);
                         if (table == nullptr)
                             return;
                         if (table->rd_rel->relkind == RELKIND_RELATION &&
                             table->rd_rel->relowner == owner_of(stream->pages) &&
                             (RelationIsPermanent(table) || !RecoveryInProgress()))
                             scan_rows(table, GetActiveSnapshot(), [&](TupleTableSlot *) {
                                 count++;
                                 return false;
                             });
                         relation_close(table, NoLock);
                     });
    PG_RETURN_INT64(count);
}

} // namespace advisory_ingest
