#include "ddl/default_ledgers.h"

#include "ledger/ledger_setup.h"
#include "server/catalog.h"
#include "server/restore.h"
#include "server/scopes.h"
#include "server/statement.h"
#include "server/table_scan.h"

namespace advisory_ingest {

namespace {

constexpr std::array<LedgerName, 2> defaults{
    {{"stream", default_name.data()}, {"counter", default_name.data()}}};

// Waits for writers, and keeps them out from then on.
bool has_rows(Oid relation) {
    if (get_rel_relkind(relation) != RELKIND_RELATION)
        return false;
    Relation table = table_open(relation, AccessExclusiveLock);
    const bool found = scan_latest_rows(table, [](TupleTableSlot *) { return true; });
    table_close(table, NoLock);
    return found;
}

// A target that has been moved to another schema is the user's, and stays.
Oid own_target(const LedgerDefinition &ledger) {
    return get_rel_namespace(ledger.target) == get_rel_namespace(ledger.pages) ? ledger.target
                                                                               : InvalidOid;
}

Vector<Oid> relations_with_target(const LedgerDefinition &ledger) {
    Vector relations{own_target(ledger)};
    relations.append(relations_of_ledger(ledger));
    return relations;
}

void drop_with_target(const LedgerDefinition &ledger, DropBehavior behavior) {
    const Oid target = own_target(ledger);
    with_fixed_search_path([&] {
        drop_ledger(ledger, behavior);
        if (OidIsValid(target))
            execute("DROP TABLE %s %s", qualified_name(target), spell(behavior));
    });
}

void drop_unused_in_restore(const CreateStmt &command) {
    const char *schema = command.relation->schemaname;
    if (!may_be_restoring() || command.if_not_exists || schema == nullptr ||
        strcmp(schema, storage_schema) != 0)
        return;
    const Oid existing = RangeVarGetRelid(command.relation, NoLock, true);
    if (!OidIsValid(existing) || !compat::owns_relation(existing, GetUserId()))
        return;
    for (const LedgerName name : defaults)
        if (const std::optional<LedgerDefinition> ledger = LedgerDefinition::named(name)) {
            const Vector<Oid> relations = relations_with_target(*ledger);
            if (contains(relations, existing) &&
                compat::owns_relation(ledger->pages, GetUserId()) &&
                std::ranges::none_of(relations, has_rows))
                drop_with_target(*ledger, DROP_RESTRICT);
        }
}

// Keys alone are of no use without the extension.
void require_no_data(const LedgerDefinition &ledger) {
    for (const Oid relation : relations_with_target(ledger))
        if (relation != ledger.log && has_rows(relation))
            ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                    errmsg("cannot drop extension \"advisory_ingest\" because table %s has rows",
                           qualified_name(relation)),
                    errdetail("It belongs to the default %s.", ledger.kind),
                    errhint("Empty the table, or use DROP ... CASCADE to drop the rows too."));
}

void drop_with_extension(const DropStmt &command) {
    const auto is_ours = [](Node *name) { return strcmp(strVal(name), "advisory_ingest") == 0; };
    // The command itself will refuse anybody else.
    if (command.removeType != OBJECT_EXTENSION || !superuser() ||
        std::ranges::none_of(items(command.objects), is_ours))
        return;
    for (const LedgerName name : defaults)
        if (const std::optional<LedgerDefinition> ledger = LedgerDefinition::named(name)) {
            // pg_restore --clean is about to put the dump's rows in their place.
            if (command.behavior != DROP_CASCADE && !is_surely_restoring())
                require_no_data(*ledger);
            drop_with_target(*ledger, command.behavior);
        }
}

} // namespace

void drop_defaults_before(Node *command) {
    if (IsA(command, CreateStmt))
        drop_unused_in_restore(*castNode(CreateStmt, command));
    else if (IsA(command, DropStmt))
        drop_with_extension(*castNode(DropStmt, command));
}

} // namespace advisory_ingest
