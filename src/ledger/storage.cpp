#include "ledger/storage.h"

#include "ledger/key_log.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

[[noreturn]] void raise_unusable(Relation log, const char *reason) {
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("key log \"%s\" cannot be used", RelationGetRelationName(log)),
            errdetail("%s", reason));
    pg_unreachable();
}

// Needs no right on the schema, unlike RangeVarGetRelid: a restore builds the log's index as its
// owner, before it has restored any grant.
Oid find_relation(Oid schema, const char *name, LOCKMODE mode) {
    // The server would cut a longer name short, and might then find another relation.
    if (strlen(name) >= NAMEDATALEN)
        return InvalidOid;
    AcceptInvalidationMessages();
    for (;;) {
        const Oid relation = get_relname_relid(name, schema);
        if (!OidIsValid(relation))
            return InvalidOid;
        LockRelationOid(relation, mode);
        if (get_relname_relid(name, schema) == relation)
            return relation;
        UnlockRelationOid(relation, mode);
    }
}

// The table's only index, if that is valid and of the method; else InvalidOid. The caller's lock on
// the table keeps it in being, since it backs a constraint.
Oid sole_index(Oid table, const char *method) {
    Oid index = InvalidOid;
    int count = 0;
    indexes_of(table).for_each([&](HeapTuple row, TupleDesc) {
        const auto &form = *reinterpret_cast<Form_pg_index>(GETSTRUCT(row));
        count += form.indislive ? 1 : 0;
        if (form.indisvalid && form.indisexclusion &&
            heap_attisnull(row, Anum_pg_index_indpred, nullptr))
            index = form.indexrelid;
    });
    return count == 1 &&
                   class_field(index, &FormData_pg_class::relam) == get_index_am_oid(method, false)
               ? index
               : InvalidOid;
}

bool has_insert_or_delete_trigger(Relation table) {
    const TriggerDesc *all = table->trigdesc;
    return all != nullptr &&
           std::any_of(all->triggers, all->triggers + all->numtriggers, [](const Trigger &trigger) {
               return TRIGGER_FOR_INSERT(trigger.tgtype) || TRIGGER_FOR_DELETE(trigger.tgtype);
           });
}

} // namespace

Oid find_storage(const char *kind, const char *name, const char *suffix, LOCKMODE mode) {
    return find_relation(LookupExplicitNamespace(storage_schema, false),
                         psprintf("%s_%s_%s", kind, name, suffix), mode);
}

std::optional<LedgerPages> LedgerPages::of(Relation log) {
    constexpr std::string_view suffix = "_log";
    const std::string_view log_name = RelationGetRelationName(log);
    if (!log_name.ends_with(suffix))
        return std::nullopt;
    const Oid table_id = find_relation(
        RelationGetNamespace(log),
        psprintf("%.*s_pages", static_cast<int>(log_name.size() - suffix.size()), log_name.data()),
        AccessShareLock);
    if (!OidIsValid(table_id))
        return std::nullopt;

    const Oid index = sole_index(table_id, "advisory_ingest_pages");
    if (!OidIsValid(index))
        return std::nullopt;
    LockRelationOid(index, RowExclusiveLock);
    return LedgerPages{table_id, index,
                       class_field(table_id, &FormData_pg_class::relowner).value_or(InvalidOid)};
}

void LedgerPages::require_belonging_to(Relation log) const {
    if (!belong_to(log))
        raise_unusable(
            log, psprintf("It must have the same owner as table \"%s\".", get_rel_name(table)));
}

LedgerStorage LedgerStorage::load(Oid log_id, Dependencies &dependencies) {
    dependencies.add(log_id, RowExclusiveLock);
    Relation log = table_open(log_id, NoLock);
    if (log->rd_rel->relkind != RELKIND_RELATION || !RelationIsPermanent(log))
        raise_unusable(log, "It must be an ordinary logged table.");
    // Claims write the log directly, and would leave any other index behind.
    if (!OidIsValid(sole_index(log_id, "advisory_ingest_log")))
        raise_unusable(log, "It must have the exclusion constraint that it was made with, and no "
                            "other index. Is a restore still running?");
    if (has_insert_or_delete_trigger(log))
        raise_unusable(log, "It must have no trigger on INSERT or DELETE, as none would fire.");

    const std::optional<LedgerPages> pages = LedgerPages::of(log);
    if (!pages)
        raise_unusable(log, "Its table of pages, or the exclusion constraint on that, is missing. "
                            "Is a restore still running?");
    pages->require_belonging_to(log);
    dependencies.add(pages->table);
    dependencies.add(pages->index, RowExclusiveLock);

    const KeyShape shape = shape_of_log(log);
    for (const Oid row_type : shape.row_types())
        dependencies.add(row_type, AccessShareLock);
    const LedgerStorage storage{log_id, pages->owner,          *pages,
                                shape,  key_types_of_log(log), index_source(log, shape)};
    table_close(log, NoLock);
    return storage;
}

const LedgerStorage &LedgerStorage::cached_for(Oid log) {
    return cached<LedgerStorage>(log, [&](Dependencies &dependencies) {
        return create<LedgerStorage>(load(log, dependencies));
    });
}

bool LedgerStorage::may_claim() const {
    return pg_class_aclcheck(pages.table, GetUserId(), ACL_INSERT) == ACLCHECK_OK;
}

void raise_permission_denied(const Subject &subject) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("permission denied for %s \"%s\"", subject.noun, subject.name),
            errhint("Its owner can call advisory_ingest.grant_%s().", subject.noun));
    pg_unreachable();
}

void LedgerStorage::require_claim_right(const Subject &subject) const {
    if (!may_claim())
        raise_permission_denied(subject);
}

void LedgerStorage::require_ownership(const Subject &subject) const {
    if (!has_privs_of_role(GetUserId(), owner))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("must be owner of %s \"%s\"", subject.noun, subject.name));
}

} // namespace advisory_ingest
