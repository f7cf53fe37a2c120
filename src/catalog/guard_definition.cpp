#include "catalog/guard_definition.h"

#include "keys/keys.h"
#include "server/catalog.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

constexpr int claim_trigger_arguments = 3;

bool always_fires(const FormData_pg_trigger &trigger) {
    return trigger.tgenabled == TRIGGER_FIRES_ALWAYS && TRIGGER_FOR_INSERT(trigger.tgtype) &&
           TRIGGER_FOR_UPDATE(trigger.tgtype) && trigger.tgattr.dim1 == 0;
}

// $1 is the guard's first trigger. The lock on that puts the changes to its row in order.
uint64 on_clean_ups(const GuardDefinition &guard, const char *sql, int64 second = 0,
                    LOCKMODE mode = ShareUpdateExclusiveLock) {
    const Oid trigger = get_trigger_oid(guard.table, guard.trigger, false);
    LockDatabaseObject(TriggerRelationId, trigger, 0, mode);
    const Oid owner =
        owner_of(get_relname_relid("clean_ups", get_namespace_oid("advisory_ingest", false)));
    return run_on_latest(owner, sql, {trigger, second});
}

} // namespace

void GuardDefinition::begin_clean_up() const {
    forget_clean_up();
    on_clean_ups(*this,
                 "WITH dropped AS (DELETE FROM advisory_ingest.clean_ups WHERE ctid IN ("
                 "  SELECT ctid FROM advisory_ingest.clean_ups"
                 "  WHERE guard NOT IN (SELECT oid FROM pg_trigger) FOR UPDATE SKIP LOCKED))"
                 " INSERT INTO advisory_ingest.clean_ups"
                 " SELECT $1, pg_backend_pid(), advisory_ingest.key_basis(index)"
                 " FROM advisory_ingest.guard_definitions"
                 " WHERE trigger_oid = $1 AND advisory_ingest.always_fires(index, trigger_name)");
}

void GuardDefinition::note_keys_left(int64 keys) const {
    on_clean_ups(*this,
                 "UPDATE advisory_ingest.clean_ups SET keys_left = $2"
                 " WHERE guard = $1 AND backend = pg_backend_pid()",
                 keys);
}

void GuardDefinition::forget_clean_up() const {
    on_clean_ups(*this, "DELETE FROM advisory_ingest.clean_ups WHERE guard = $1");
}

bool GuardDefinition::is_clean() const {
    const char *sql =
        "SELECT FROM advisory_ingest.guard_definitions WHERE (trigger_oid, keys_left) = ($1, 0)";
    return on_clean_ups(*this, sql, 0, AccessShareLock) > 0;
}

bool is_claim_function(Oid function) {
    return get_func_namespace(function) == get_namespace_oid("advisory_ingest", true) &&
           strcmp(get_func_name(function), "guard_claim") == 0;
}

GuardDefinition::Triggers GuardDefinition::triggers_on(Oid partition, Snapshot catalogs) const {
    const auto names = trigger_names();
    Triggers triggers;
    uint64 version = 0;
    int firing = 0;
    triggers_of(partition, catalogs).for_each([&](auto &found, HeapTuple row) {
        for (size_t i = 0; i < names.size(); i++) {
            if (strcmp(NameStr(found.tgname), names[i]) != 0)
                continue;
            if (i == 0)
                triggers.first = found.oid;
            triggers.enabled[i] = found.tgenabled;
            firing += always_fires(found) ? 1 : 0;
            const TransactionId writer = HeapTupleHeaderGetRawXmin(row->t_data);
            triggers.is_own_change |=
                TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row->t_data));
            // The place tells apart the versions that one transaction has written.
            version = mix(version, {writer, ItemPointerGetBlockNumber(&row->t_self),
                                    ItemPointerGetOffsetNumber(&row->t_self)});
        }
    });
    if (firing == 2)
        triggers.version = version;
    return triggers;
}

Vector<GuardDefinition> guards_of(Oid table) {
    Vector<GuardDefinition> guards;
    if (class_field(table, &FormData_pg_class::relhastriggers) != true)
        return guards;
    triggers_of(table).for_each([&](const FormData_pg_trigger &found, HeapTuple row) {
        if (OidIsValid(found.tgparentid) || found.tgnargs != claim_trigger_arguments ||
            !is_claim_function(found.tgfoid))
            return;
        const Vector<const char *> arguments = trigger_arguments(row);
        guards.push_back({table, pstrdup(NameStr(found.tgname)), arguments[0],
                          strcmp(arguments[1], "skip") == 0,
                          strcmp(arguments[2], "nulls distinct") == 0});
    });
    return guards;
}

std::optional<GuardDefinition> guard_on(Oid table, const char *index) {
    for (const GuardDefinition &guard : guards_of(table))
        if (strcmp(guard.index, index) == 0)
            return guard;
    return std::nullopt;
}

} // namespace advisory_ingest
