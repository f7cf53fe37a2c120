#include "catalog/guard_definition.h"

#include "keys/keys.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

constexpr int claim_trigger_arguments = 3;

// Calls visit(row of pg_trigger, its fields, the catalog's description).
template <typename Visit>
void for_each_trigger(Oid table, Snapshot catalogs, Visit visit) {
    CatalogRows{TriggerRelationId, TriggerRelidNameIndexId, Anum_pg_trigger_tgrelid, table,
                catalogs}
        .for_each([&](HeapTuple row, TupleDesc catalog) {
            visit(row, *reinterpret_cast<Form_pg_trigger>(GETSTRUCT(row)), catalog);
        });
}

bool always_fires(const FormData_pg_trigger &trigger) {
    return trigger.tgenabled == TRIGGER_FIRES_ALWAYS && TRIGGER_FOR_INSERT(trigger.tgtype) &&
           TRIGGER_FOR_UPDATE(trigger.tgtype) && trigger.tgattr.dim1 == 0;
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

// As COMMENT does it, but for whoever owns a partition too.
void GuardDefinition::note_progress(const char *note, bool only_replace) const {
    const Oid first = get_trigger_oid(table, trigger, false);
    LockDatabaseObject(TriggerRelationId, first, 0, ShareUpdateExclusiveLock);
    if (!only_replace || GetComment(first, TriggerRelationId, 0) != nullptr)
        CreateComments(first, TriggerRelationId, 0, note);
    CommandCounterIncrement();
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
    for_each_trigger(partition, catalogs, [&](HeapTuple row, const auto &found, TupleDesc) {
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
    for_each_trigger(
        table, nullptr, [&](HeapTuple row, const FormData_pg_trigger &found, TupleDesc catalog) {
            if (OidIsValid(found.tgparentid) || found.tgnargs != claim_trigger_arguments ||
                !is_claim_function(found.tgfoid))
                return;
            bool is_null = false;
            const char *index = VARDATA(
                DatumGetByteaPCopy(heap_getattr(row, Anum_pg_trigger_tgargs, catalog, &is_null)));
            const char *on_duplicate = index + strlen(index) + 1;
            const char *nulls = on_duplicate + strlen(on_duplicate) + 1;
            guards.push_back({table, pstrdup(NameStr(found.tgname)), index,
                              parse_on_duplicate(on_duplicate),
                              strcmp(nulls, "nulls distinct") == 0});
        });
    return guards;
}

std::optional<GuardDefinition> guard_on(Oid table, const char *index) {
    for (const GuardDefinition &guard : guards_of(table))
        if (strcmp(guard.index, index) == 0)
            return guard;
    return std::nullopt;
}

Vector<Oid> table_and_ancestors(Oid table) {
    Vector<Oid> tables;
    tables.push_back(table);
    while (get_rel_relispartition(tables.back()))
        tables.push_back(get_partition_parent(tables.back(), true));
    return tables;
}

} // namespace advisory_ingest
