#include "ledger/storage.h"

#include "ledger/key_log.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

[[noreturn]] void raise_unusable(Relation log, const char *reason) {
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("key log \"%s\" cannot be used", RelationGetRelationName(log)),
            errdetail("%s", reason));
}

// The table's only index, if that is valid and of the method; else InvalidOid.
Oid sole_index(Oid table, const char *method) {
    Oid index = InvalidOid;
    int count = 0;
    indexes_of(table).for_each([&](const FormData_pg_index &form, HeapTuple row) {
        // What a refused concurrent build leaves behind is not ready, and wants no inserts.
        count += form.indisready ? 1 : 0;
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

Oid LedgerPages::index_of(Oid table) {
    return sole_index(table, "advisory_ingest_pages");
}

Oid index_of_log(Oid log) {
    return sole_index(log, "advisory_ingest_log");
}

// Leaves the table unlocked: DROP TABLE of a target locks it before the log, as it drops its link.
std::optional<LedgerPages> LedgerPages::of(Relation log) {
    for (Oid locked = InvalidOid;;) {
        const auto definition = LedgerDefinition::of_log(RelationGetRelid(log));
        const Oid index = definition ? index_of(definition->pages) : InvalidOid;
        if (!definition || !OidIsValid(index))
            return std::nullopt;
        if (std::exchange(locked, index) == index)
            return LedgerPages{definition->pages, index, owner_of(definition->pages)};
        LockRelationOid(index, RowExclusiveLock);
    }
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
    const Oid log_index = index_of_log(log_id);
    if (!OidIsValid(log_index))
        raise_unusable(log, "It must have the exclusion constraint that it was made with, and no "
                            "other index. Is a restore still running?");
    if (has_insert_or_delete_trigger(log))
        raise_unusable(log, "It must have no trigger on INSERT or DELETE, as none would fire.");

    const std::optional<LedgerPages> pages = LedgerPages::of(log);
    if (!pages)
        raise_unusable(log, "Its table of pages, or the exclusion constraint on that, is missing. "
                            "Is a restore still running?");
    pages->require_belonging_to(log);
    dependencies.add(log_index, RowExclusiveLock);
    dependencies.add(pages->table);
    dependencies.add(pages->index, RowExclusiveLock);

    const KeyShape shape = shape_of_log(log);
    for (const Oid row_type : shape.row_types())
        dependencies.add(row_type, AccessShareLock);
    const LedgerStorage storage{
        log_id, log_index, *pages, shape, key_types_of_log(log), index_source(log, shape)};
    table_close(log, NoLock);
    return storage;
}

const LedgerStorage &LedgerStorage::cached_for(Oid log) {
    return cached<LedgerStorage>(log, [&](Dependencies &dependencies) {
        return create<LedgerStorage>(load(log, dependencies));
    });
}

void raise_permission_denied(const Subject &subject) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("permission denied for %s \"%s\"", subject.noun, subject.name),
            errhint("Its owner can call advisory_ingest.grant_%s().", subject.noun));
}

void LedgerStorage::require_claim_right(const Subject &subject) const {
    if (pg_class_aclcheck(pages.table, GetUserId(), ACL_INSERT) != ACLCHECK_OK)
        raise_permission_denied(subject);
}

void LedgerStorage::require_ownership(const Subject &subject) const {
    LedgerName{subject.noun, subject.name}.require_owner(pages.table);
}

} // namespace advisory_ingest
