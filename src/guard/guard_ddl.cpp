#include "guard/guard_ddl.h"

#include "catalog/indexes.h"
#include "catalog/inheritance.h"
#include "duplicates/duplicates.h"
#include "guard/guard_setup.h"
#include "guard/partition_lock.h"
#include "guard/skipping.h"
#include "probe/keyed_table.h"
#include "server/catalog.h"
#include "server/neighbours.h"
#include "server/parse_trees.h"
#include "server/table_scan.h"

namespace advisory_ingest::guard {

namespace {

// The owner of a schema may drop whatever is in it.
Oid find_own_relation(const RangeVar *name, bool to_drop = false) {
    const Oid relation = name != nullptr ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;
    const bool is_own =
        OidIsValid(relation) &&
        (compat::owns_relation(relation, GetUserId()) ||
         (to_drop && compat::owns_schema(get_rel_namespace(relation), GetUserId())));
    return is_own ? relation : InvalidOid;
}

std::optional<GuardDefinition> find_own_guard(const RangeVar *name, bool to_drop = false) {
    const Oid index = find_own_relation(name, to_drop);
    const Oid table = OidIsValid(index) ? IndexGetRelation(index, true) : InvalidOid;
    if (!OidIsValid(table))
        return std::nullopt;
    // Waits for a guard that is being set, but leaves the order of the command's own locks alone.
    LockRelationOid(index, ShareUpdateExclusiveLock);
    UnlockRelationOid(index, ShareUpdateExclusiveLock);
    const char *index_name = get_rel_name(index);
    return index_name != nullptr ? guard_on(table, index_name) : std::nullopt;
}

// Those of the table and of all below it, or of a type's tables.
Vector<GuardDefinition> guards_under(Oid relation) {
    Vector<GuardDefinition> guards;
    for (const Oid table : tables_with_columns_of(relation))
        guards.append(guards_of(table));
    return guards;
}

// Those of the table and of all above it, from the top down. lock(table) comes before each.
template <typename Lock>
Vector<GuardDefinition> guards_over(Oid table, Lock lock) {
    Vector<GuardDefinition> guards;
    const Vector<Oid> tables = table_and_ancestors(table);
    for (size_t i = tables.size(); i-- > 0;) {
        if (guards_of(tables[i]).empty())
            continue;
        lock(tables[i]);
        guards.append(guards_of(tables[i]));
    }
    return guards;
}

// The names pair the triggers and order them. Citus renames them when it takes over a local table.
void refuse_to_rename_trigger(const RenameStmt &command) {
    for (const GuardDefinition &guard : guards_of(find_own_relation(command.relation)))
        if (contains(guard.trigger_names(), std::string_view(command.subname)))
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("cannot rename a trigger of guard \"%s\"", guard.index),
                    has_citus() ? errdetail("A guarded table cannot become a Citus table.") : 0);
}

void follow_rename(const RenameStmt &command) {
    if (command.renameType == OBJECT_TRIGGER)
        refuse_to_rename_trigger(command);
    if (command.renameType == OBJECT_INDEX || command.renameType == OBJECT_TABLE)
        if (const std::optional<GuardDefinition> guard = find_own_guard(command.relation))
            rename_index_of(*guard, command.newname);
}

void raise_index_is_guarded(const char *index) {
    ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
            errmsg("cannot drop index \"%s\" because it has a guard", index),
            errhint("Call advisory_ingest.drop_guard() first."));
}

// DROP INDEX CONCURRENTLY has committed its damage by the time that sql_drop fires.
void before_drop(const DropStmt &command) {
    for (List *name : items<List>(command.removeType == OBJECT_INDEX ? command.objects : NIL))
        if (const auto guard = find_own_guard(makeRangeVarFromNameList(name), true))
            raise_index_is_guarded(guard->index);
}

// The command's own lock on the parent waits for a guard that is being set.
void refuse_child_of(const RangeVar *parent) {
    const Oid table = find_own_relation(parent);
    if (!OidIsValid(table) || get_rel_relkind(table) != RELKIND_RELATION)
        return;
    LockRelationOid(table, ShareUpdateExclusiveLock);
    for (const GuardDefinition &guard : guards_of(table))
        raise_inheritance(guard.index);
}

void require_unique_rows(const KeyedTable &table, Partition partition, bool nulls_distinct) {
    Relation relation = table_open(partition.table, NoLock);
    Relation index = index_open(partition.index, AccessShareLock);
    const KeyMaker keys(KeyExpressions::as_executed(index, relation), nulls_distinct);
    PushActiveSnapshot(GetLatestSnapshot());
    scan_latest_rows(relation, [&](TupleTableSlot *row) {
        const IndexKey key = keys.key_of(row);
        if (!key.empty() && table.is_duplicate(key, ChangingRow::await))
            table.raise_duplicate(key);
        return false;
    });
    PopActiveSnapshot();
    index_close(index, NoLock);
    table_close(relation, NoLock);
}

void check_new_partition(Oid parent, const AlterTableCmd &action) {
    for (const GuardDefinition &guard : guards_over(parent, keep_out_writers)) {
        const Oid partition = attached_partition(parent, action);
        const Oid index = find_index(guard.table, guard.index);
        if (!OidIsValid(valid_copy_of(guard.table, index)))
            continue;
        const KeyedTable table(*create<Dependencies>(), guard.table, index);
        with_error_context(
            [&] {
                errcontext("checking the rows of new partition \"%s\"", get_rel_name(partition));
            },
            [&] {
                as_role(owner_of(guard.table), [&] {
                    for (const Oid leaf : table_and_partitions(partition, NoLock))
                        if (get_rel_relkind(leaf) == RELKIND_RELATION)
                            require_unique_rows(table, table.partition(leaf), guard.nulls_distinct);
                });
            });
    }
}

// Rows that come while a trigger is off may be duplicates. A null name stands for all triggers.
void forget_clean_ups(Oid table, const char *trigger) {
    for (const auto &guards : {guards_over(table, [](Oid) {}), guards_under(table)})
        for (const GuardDefinition &guard : guards)
            if (trigger == nullptr || std::string_view(trigger).starts_with(guard.trigger))
                guard.forget_clean_up();
}

// Widening a varchar is instant, and should stay so.
bool keeps_values(Oid table, AttrNumber column, const AlterTableCmd &action) {
    if (action.subtype != AT_AlterColumnType)
        return false;
    const auto *change = castNode(ColumnDef, action.def);
    Oid old_type = InvalidOid;
    Oid collation = InvalidOid;
    int32 old_limit = -1;
    get_atttypetypmodcoll(table, column, &old_type, &old_limit, &collation);
    const auto [new_type, new_limit] = resolve(change->typeName);
    const auto is_text = [](Oid type) { return type == TEXTOID || type == VARCHAROID; };
    return change->raw_default == nullptr && change->collClause == nullptr &&
           collation == get_typcollation(new_type) && is_text(old_type) && is_text(new_type) &&
           (new_limit < 0 || (old_limit >= 0 && new_limit >= old_limit));
}

// A command that gives a key's column new values can make keys equal, so duplicates are counted
// after it. The old ones may stay only if it cannot part any of them, since that would hide as many
// new ones: their values must be identical, and be converted alike.
struct Rewrite {
    const AlterTableStmt *command;
    Oid table;
    NameData index;
    std::optional<int64> allowed; // none if no key changes
};
Vector<Rewrite> rewrites; // until the transaction ends

void count_before_rewrite(const AlterTableStmt &command, const GuardDefinition &guard) {
    LockRelationOid(guard.table, AccessExclusiveLock);
    table_and_partitions(guard.table, AccessExclusiveLock);
    const Oid index = find_index(guard.table, guard.index);
    if (!OidIsValid(index))
        return;
    const Vector<AttrNumber> columns = KeySql(index).columns_read;
    bool changes_keys = false;
    bool may_part = false;
    for (const AlterTableCmd *action : items<AlterTableCmd>(command.cmds)) {
        const AttrNumber column =
            compat::rewrites_column(action->subtype) ? get_attnum(guard.table, action->name) : 0;
        if (column > 0 && (contains(columns, column) || contains(columns, 0))) {
            changes_keys |= !keeps_values(guard.table, column, *action);
            may_part |= action->subtype != AT_AlterColumnType || !only_casts(*action);
        }
    }
    Relation relation = index_open(index, AccessShareLock);
    may_part |= !is_plain_index(relation) || !_bt_allequalimage(relation, false);
    Rewrite rewrite{&command, guard.table, relation->rd_rel->relname, std::nullopt};
    index_close(relation, NoLock);
    if (changes_keys)
        rewrite.allowed = may_part ? 0 : count_duplicate_rows(index);
    if (rewrites.data() == nullptr)
        on_reset(
            TopTransactionContext, [](void *) { rewrites = {}; }, nullptr);
    in_context(TopTransactionContext, [&] { rewrites.push_back(rewrite); });
}

void prepare_to_rewrite(const AlterTableStmt &command, Oid relation) {
    if (std::ranges::none_of(items<AlterTableCmd>(command.cmds), compat::rewrites_column,
                             &AlterTableCmd::subtype))
        return;
    // The command's own lock, which waits for a guard that is being set.
    LockRelationOid(relation, AccessExclusiveLock);
    for (const GuardDefinition &guard : guards_under(relation))
        if (compat::owns_relation(guard.table, GetUserId()))
            count_before_rewrite(command, guard);
}

void check_rewritten_keys(const AlterTableStmt &command) {
    for (const auto &[counted_for, table, name, allowed] : copy_of<Rewrite>(rewrites)) {
        if (counted_for != &command)
            continue;
        // A partition's index is made anew, and not always under its old name.
        const Oid index = find_index(table, NameStr(name));
        if (!OidIsValid(index))
            raise_index_is_guarded(NameStr(name));
        if (allowed && count_duplicate_rows(index) > *allowed)
            ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
                    errmsg("the new values violate unique constraint \"%s\"", NameStr(name)),
                    errhint("If the table has old duplicates, remove them first."),
                    err_generic_string(PG_DIAG_CONSTRAINT_NAME, NameStr(name)));
    }
}

void before_alter(const AlterTableStmt &command) {
    // An earlier command may have had the same address.
    for (Rewrite &earlier : rewrites)
        if (earlier.command == &command)
            earlier.command = nullptr;
    const Oid own = find_own_relation(command.relation);
    if (!OidIsValid(own) || command.objtype == OBJECT_INDEX)
        return;
    for (const AlterTableCmd *action : items<AlterTableCmd>(command.cmds)) {
        // Before the command locks partitions, which a writer may be about to probe.
        if (action->subtype == AT_AttachPartition)
            guards_over(own, keep_out_writers);
        else if (action->subtype == AT_DetachPartition)
            guards_over(own, note_partition_leaving);
        else if (action->subtype == AT_AddInherit)
            refuse_child_of(castNode(RangeVar, action->def));
    }
    prepare_to_rewrite(command, own);
}

// Afterwards the new table could hide its parent's name.
void before_create(const CreateStmt &command, bool is_foreign) {
    for (const RangeVar *parent : items<RangeVar>(command.inhRelations)) {
        if (command.partbound == nullptr) {
            refuse_child_of(parent);
        } else if (is_foreign) {
            for (const GuardDefinition &guard :
                 guards_over(find_own_relation(parent), keep_out_writers))
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("guard \"%s\" cannot cover a foreign partition", guard.index));
        } else {
            // The transaction may go on to fill the partition.
            guards_over(find_own_relation(parent), stop_passing_writers);
        }
    }
}

} // namespace

void before_command(Node *command) {
    if (IsA(command, RenameStmt))
        follow_rename(*castNode(RenameStmt, command));
    else if (IsA(command, DropStmt))
        before_drop(*castNode(DropStmt, command));
    else if (IsA(command, AlterTableStmt))
        before_alter(*castNode(AlterTableStmt, command));
    else if (IsA(command, CreateStmt))
        before_create(*castNode(CreateStmt, command), false);
    else if (IsA(command, CreateForeignTableStmt))
        before_create(castNode(CreateForeignTableStmt, command)->base, true);
    else if (IsA(command, CreateSchemaStmt))
        for (Node *element : items(castNode(CreateSchemaStmt, command)->schemaElts))
            if (IsA(element, CreateStmt))
                before_create(*castNode(CreateStmt, element), false);
}

void after_command(Node *command) {
    if (!IsA(command, AlterTableStmt))
        return;
    check_rewritten_keys(*castNode(AlterTableStmt, command));
    for (const AlterTableCmd *action : actions_of(command)) {
        const AlterTableType type = action->subtype;
        if (type == AT_AttachPartition)
            check_new_partition(altered_object(command), *action);
        else if (type == AT_DisableTrig || type == AT_DisableTrigAll ||
                 type == AT_DisableTrigUser || type == AT_EnableReplicaTrig)
            forget_clean_ups(altered_object(command), action->name);
    }
}

// Only its deleted row in pg_index still tells the table of a dropped index.
void after_drops(std::span<const DroppedObject> dropped) {
    for (const DroppedObject &object : dropped) {
        if (object.type == "index")
            for (const auto &row : index_row(object.id, SnapshotAny).all())
                if (const char *name = object.names[1];
                    guard_on(row.indrelid, name) && !OidIsValid(find_index(row.indrelid, name)))
                    raise_index_is_guarded(name);
        if (object.type == "table")
            for (const auto &link : parents_of(object.id, SnapshotAny).all())
                guards_over(link.inhparent, note_partition_leaving);
        if (object.type == "trigger" && object.was_named && OidIsValid(object.table()))
            forget_clean_ups(object.table(), object.names[2]);
    }
}

} // namespace advisory_ingest::guard
