// The SQL functions that serve every ledger, a stream's or a counter's.
#include "keys/arguments.h"
#include "ledger/prune.h"
#include "ledger/rebuild.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

bool is_damage(int sqlstate) {
    return sqlstate == ERRCODE_INDEX_CORRUPTED || sqlstate == ERRCODE_DATA_CORRUPTED;
}

// One damaged index must not take the view of all ledgers with it.
const char *state_of(Relation log, Relation pages) {
    const std::optional<KeyShape> shape = try_shape_of_log(log);
    if (!shape)
        return "unusable";
    const IndexSource source = index_source(log, *shape);
    const char *state = nullptr;
    const ErrorData *damage = in_subtransaction(is_damage, [&] {
        const HashIndex index(pages);
        state = index.is_complete_for(source)   ? "ready"
                : index.is_started_from(source) ? "rebuilding"
                                                : "rebuilds on first use";
        return true;
    });
    return damage != nullptr ? "damaged" : state;
}

const char *find_problem(const LedgerStorage &storage) {
    Relation log = table_open(storage.log, NoLock);
    Relation pages = index_open(storage.pages.index, NoLock);
    uint64 missing = 0;
    const ErrorData *damage = in_subtransaction(is_damage, [&] {
        HashIndex index(pages);
        complete_index(storage, log, index);
        missing = count_missing_entries(storage, log, index);
        return true;
    });

    const char *problem = nullptr;
    if (damage != nullptr)
        problem = damage->message;
    else if (missing > 0)
        problem = psprintf("index \"%s\" lacks " UINT64_FORMAT " of the logged keys",
                           RelationGetRelationName(pages), missing);
    if (problem != nullptr)
        problem = psprintf("%s; to repair the index, run: %s", problem,
                           IndexPages(pages).repair_statement());
    index_close(pages, NoLock);
    table_close(log, NoLock);
    return problem;
}

} // namespace

SQL_FUNCTION(ledger_prune_all) {
    PreventCommandIfReadOnly("prune()");
    as_procedure(fcinfo, [] {
        SPI_execute("SELECT log FROM advisory_ingest.expiring_ledgers", false, 0);
        Vector<Oid> logs;
        for (uint64 row = 0; row < SPI_processed; row++)
            logs.push_back(DatumGetObjectId(result_field(row, 0).value_or(0)));
        prune(logs, IfBusy::skip);
    });
    PG_RETURN_VOID();
}

SQL_FUNCTION(ledger_prune_one) {
    PreventCommandIfReadOnly("prune_ledger()");
    SPI_connect();
    // The memory is about to be lengthened, so a row whose deleter rolled back would be known
    // again.
    prune(std::array{PG_GETARG_OID(0)}, IfBusy::wait);
    SPI_finish();
    PG_RETURN_VOID();
}

SQL_FUNCTION(ledger_verify) {
    const char *name = required_string(fcinfo, 0, "name");
    PreventCommandDuringRecovery("verify()");
    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    const auto &result = *reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo);

    bool exists = false;
    bool allowed = false;
    for (const char *kind : {"stream", "counter"}) {
        const Oid log = find_storage(kind, name, "log", RowExclusiveLock);
        if (!OidIsValid(log))
            continue;
        exists = true;
        const LedgerStorage &storage = LedgerStorage::cached_for(log);
        if (!storage.may_claim())
            continue;
        allowed = true;
        if (const char *problem = find_problem(storage)) {
            Datum value = CStringGetTextDatum(psprintf("%s \"%s\": %s", kind, name, problem));
            bool is_null = false;
            tuplestore_putvalues(result.setResult, result.setDesc, &value, &is_null);
        }
    }
    if (!exists)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("there is no stream or counter named \"%s\"", name));
    if (!allowed)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied for stream or counter \"%s\"", name));
    PG_RETURN_VOID();
}

// Keeps no lock, so that a view can show any number of ledgers.
SQL_FUNCTION(ledger_state) {
    Relation log = try_relation_open(PG_GETARG_OID(0), AccessShareLock);
    Relation pages = try_relation_open(PG_GETARG_OID(1), AccessShareLock);
    const char *state = "unusable";
    if (RecoveryInProgress()) {
        state = "standby";
    } else if (log != nullptr && pages != nullptr && pages->rd_rel->relkind == RELKIND_INDEX &&
               pages->rd_rel->relam == get_index_am_oid("advisory_ingest_pages", false)) {
        state = state_of(log, pages);
    }
    for (Relation relation : {pages, log})
        if (relation != nullptr)
            relation_close(relation, AccessShareLock);
    PG_RETURN_TEXT_P(cstring_to_text(state));
}

SQL_FUNCTION(ledger_check_key_type) {
    const Oid type = PG_GETARG_OID(0);
    if (get_typtype(type) == TYPTYPE_PSEUDO || !get_typisdefined(type))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("type %s cannot be used in a key",
                       format_type_extended(type, -1, FORMAT_TYPE_ALLOW_INVALID)));
    KeyColumn::of(type, get_typcollation(type));
    PG_RETURN_VOID();
}

// A row trigger that makes every connection read the registry again.
SQL_FUNCTION(ledger_registry_changed) {
    if (!CALLED_AS_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function \"registry_changed\" was not called as a trigger"));
    CacheInvalidateRelcache(reinterpret_cast<TriggerData *>(fcinfo->context)->tg_relation);
    PG_RETURN_POINTER(nullptr);
}

} // namespace advisory_ingest
