#include "guard/guard_ddl.h"

#include "catalog/indexes.h"
#include "duplicates/duplicates.h"
#include "guard/guard_setup.h"
#include "guard/partition_lock.h"
#include "probe/keyed_table.h"
#include "server/catalog.h"
#include "server/list.h"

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

// Those of the table and of all below it.
Vector<GuardDefinition> guards_under(Oid table, LOCKMODE mode) {
    Vector<GuardDefinition> guards;
    LockRelationOid(table, mode);
    for (const ListCell &cell : cells(find_all_inheritors(table, mode, nullptr)))
        for (const GuardDefinition &guard : guards_of(lfirst_oid(&cell)))
            guards.push_back(guard);
    return guards;
}

void follow_rename(const RenameStmt &command) {
    if (command.renameType == OBJECT_INDEX || command.renameType == OBJECT_TABLE)
        if (const std::optional<GuardDefinition> guard = find_own_guard(command.relation))
            rename_index_of(*guard, command.newname);
}

void raise_index_is_guarded(const GuardDefinition &guard) {
    ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
            errmsg("cannot drop index \"%s\" because it has a guard", guard.index),
            errhint("Call advisory_ingest.drop_guard() first."));
}

// DROP INDEX CONCURRENTLY has committed its damage by the time that sql_drop fires.
void refuse_drop(const DropStmt &command) {
    if (command.removeType == OBJECT_INDEX)
        for (const ListCell &cell : cells(command.objects))
            if (const auto guard =
                    find_own_guard(makeRangeVarFromNameList(lfirst_node(List, &cell)), true))
                raise_index_is_guarded(*guard);
}

// The command's own lock on the parent, which waits for a guard that is being set.
void refuse_child_of(const RangeVar *parent) {
    const Oid table = find_own_relation(parent);
    if (!OidIsValid(table) || get_rel_relkind(table) != RELKIND_RELATION)
        return;
    LockRelationOid(table, ShareUpdateExclusiveLock);
    for (const GuardDefinition &guard : guards_of(table))
        raise_inheritance(guard);
}

// The guards that cover a table's new partition, with their writers shut out.
Vector<GuardDefinition> lock_guards_over(const RangeVar *parent) {
    Vector<GuardDefinition> guards;
    const Oid own = find_own_relation(parent);
    if (!OidIsValid(own) || get_rel_relkind(own) != RELKIND_PARTITIONED_TABLE)
        return guards;
    const Vector<Oid> tables = table_and_ancestors(own);
    for (size_t i = tables.size(); i-- > 0;) {
        if (guards_of(tables[i]).empty())
            continue;
        keep_out_writers(tables[i]);
        for (const GuardDefinition &guard : guards_of(tables[i]))
            guards.push_back(guard);
    }
    return guards;
}

// Comes before the command locks partitions, which a writer may be about to probe. The new
// partition is about to get the parent's triggers, whose names its own guards may have.
void prepare_to_attach(const RangeVar *parent, const RangeVar *partition) {
    const Oid own = find_own_relation(partition);
    if (lock_guards_over(parent).empty() || !OidIsValid(own) || get_rel_relispartition(own))
        return;
    const Oid new_parent = RangeVarGetRelid(parent, NoLock, false);
    for (const GuardDefinition &guard : guards_under(own, AccessExclusiveLock))
        if (OidIsValid(get_trigger_oid(new_parent, guard.trigger, true)))
            rename_triggers_of(guard, new_parent);
}

void require_unique_rows(const KeyedTable &table, Partition partition, bool nulls_distinct) {
    Relation relation = table_open(partition.table, NoLock);
    Relation index = index_open(partition.index, AccessShareLock);
    const KeyMaker keys(KeyExpressions::as_executed(index, relation), nulls_distinct);
    TupleTableSlot *row = table_slot_create(relation, nullptr);
    MemoryContext scratch = create_scratch_context();
    PushActiveSnapshot(GetLatestSnapshot());
    TableScanDesc scan = table_beginscan(relation, GetActiveSnapshot(), 0, nullptr);
    while (table_scan_getnextslot(scan, ForwardScanDirection, row))
        in_scratch(scratch, [&] {
            if (const IndexKey key = keys.key_of(row); !key.empty())
                table.require_unique(key, ChangingRow::await);
        });
    table_endscan(scan);
    PopActiveSnapshot();
    ExecDropSingleTupleTableSlot(row);
    index_close(index, NoLock);
    table_close(relation, NoLock);
}

void check_new_partition(const RangeVar *parent, const RangeVar *partition) {
    for (const GuardDefinition &guard : lock_guards_over(parent)) {
        const Oid index = find_index(guard.table, guard.index);
        if (!OidIsValid(valid_copy_of(guard.table, index)))
            continue;
        const KeyedTable table(*create<Dependencies>(), guard.table, index, guard.index);
        const List *new_tables =
            find_all_inheritors(RangeVarGetRelid(partition, NoLock, false), NoLock, nullptr);
        with_error_context(
            [&] { errcontext("checking the rows of new partition \"%s\"", partition->relname); },
            [&] {
                as_role(owner_of(guard.table), [&] {
                    for (const ListCell &cell : cells(new_tables))
                        if (get_rel_relkind(lfirst_oid(&cell)) == RELKIND_RELATION)
                            require_unique_rows(table, table.partition(lfirst_oid(&cell)),
                                                guard.nulls_distinct);
                });
            });
    }
}

// Rows that come while a trigger is off may be duplicates.
void mark_unchecked_if_disabled(Oid table) {
    const List *tables = table_and_partitions(table, NoLock);
    const auto check = [&](Oid guarded, const List *partitions) {
        for (const GuardDefinition &guard : guards_of(guarded))
            if (std::ranges::any_of(cells(partitions), [&](const ListCell &cell) {
                    const auto enabled = guard.triggers_on(lfirst_oid(&cell)).enabled;
                    return std::ranges::any_of(enabled, [](char state) {
                        return state == TRIGGER_DISABLED || state == TRIGGER_FIRES_ON_REPLICA;
                    });
                }))
                guard.note_progress(nullptr);
    };
    for (const Oid above : table_and_ancestors(table))
        check(above, tables);
    for (const ListCell &below : cells(tables).subspan(1))
        check(lfirst_oid(&below), table_and_partitions(lfirst_oid(&below), NoLock));
}

// Widening a varchar is instant, and should stay so.
bool keeps_values(Oid table, AttrNumber column, const AlterTableCmd &action) {
    if (action.subtype != AT_AlterColumnType)
        return false;
    const auto *change = castNode(ColumnDef, action.def);
    Oid old_type = InvalidOid;
    Oid new_type = InvalidOid;
    Oid collation = InvalidOid;
    int32 old_limit = -1;
    int32 new_limit = -1;
    get_atttypetypmodcoll(table, column, &old_type, &old_limit, &collation);
    typenameTypeIdAndMod(nullptr, change->typeName, &new_type, &new_limit);
    const auto is_text = [](Oid type) { return type == TEXTOID || type == VARCHAROID; };
    return change->raw_default == nullptr && change->collClause == nullptr &&
           collation == get_typcollation(new_type) && is_text(old_type) && is_text(new_type) &&
           (new_limit < 0 || (old_limit >= 0 && new_limit >= old_limit));
}

bool may_change_keys(const AlterTableStmt &command, Oid table, Oid index) {
    const Vector<AttrNumber> columns = KeySql(index).columns_read;
    return std::ranges::any_of(cells(command.cmds), [&](const ListCell &cell) {
        const auto *action = lfirst_node(AlterTableCmd, &cell);
        const AttrNumber column =
            compat::rewrites_column(action->subtype) ? get_attnum(table, action->name) : 0;
        return column > 0 &&
               std::ranges::any_of(columns,
                                   [&](int read) { return read == column || read == 0; }) &&
               !keeps_values(table, column, *action);
    });
}

// A command that gives a key's column new values can make keys equal. Old duplicates may stay, so
// they are counted before it and after. The counts last as long as the transaction.
struct Rewrite {
    const AlterTableStmt *command;
    GuardDefinition guard;
    int64 duplicates;
};
Vector<Rewrite> rewrites;

void count_before_rewrite(const AlterTableStmt &command, Oid table) {
    for (const GuardDefinition &guard : guards_under(table, AccessExclusiveLock)) {
        const Oid index = find_index(guard.table, guard.index);
        if (!OidIsValid(index) || !may_change_keys(command, guard.table, index))
            continue;
        const int64 duplicates = count_duplicate_rows(index);
        in_context(TopTransactionContext, [&] {
            if (rewrites.data() == nullptr)
                MemoryContextRegisterResetCallback(
                    TopTransactionContext,
                    create<MemoryContextCallback>([](void *) { rewrites = {}; }, nullptr, nullptr));
            rewrites.push_back({&command, guard, duplicates});
            rewrites.back().guard.trigger = pstrdup(guard.trigger);
            rewrites.back().guard.index = pstrdup(guard.index);
        });
    }
}

void prepare_to_rewrite(const AlterTableStmt &command, Oid relation) {
    if (std::ranges::none_of(cells(command.cmds), [](const ListCell &cell) {
            return compat::rewrites_column(lfirst_node(AlterTableCmd, &cell)->subtype);
        }))
        return;
    if (command.objtype != OBJECT_TYPE) {
        count_before_rewrite(command, relation);
        return;
    }
    Vector<Oid> typed_tables;
    CatalogRows{RelationRelationId, InvalidOid, Anum_pg_class_reloftype, get_rel_type_id(relation)}
        .for_each([&](HeapTuple row, TupleDesc) {
            typed_tables.push_back(reinterpret_cast<Form_pg_class>(GETSTRUCT(row))->oid);
        });
    for (const Oid table : typed_tables)
        if (compat::owns_relation(table, GetUserId()))
            count_before_rewrite(command, table);
}

void check_rewritten_keys(const AlterTableStmt &command) {
    for (const auto &[counted_for, guard, duplicates] : copy_of<Rewrite>(rewrites)) {
        const Oid index = counted_for == &command ? find_index(guard.table, guard.index) : 0;
        if (!OidIsValid(index))
            continue;
        if (count_duplicate_rows(index) > duplicates)
            ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
                    errmsg("the new values violate unique constraint \"%s\"", guard.index),
                    errdetail("They would give more rows a key that another row has."),
                    err_generic_string(PG_DIAG_CONSTRAINT_NAME, guard.index));
        if (duplicates > 0)
            guard.note_progress(nullptr);
    }
}

const RangeVar *partition_named(const AlterTableCmd &action) {
    return castNode(PartitionCmd, action.def)->name;
}

void before_alter(const AlterTableStmt &command) {
    // An earlier command may have had the same address.
    for (Rewrite &earlier : rewrites)
        if (earlier.command == &command)
            earlier.command = nullptr;
    const Oid own = find_own_relation(command.relation);
    if (!OidIsValid(own) || command.objtype == OBJECT_INDEX)
        return;
    for (const ListCell &cell : cells(command.cmds)) {
        const auto *action = lfirst_node(AlterTableCmd, &cell);
        if (action->subtype == AT_AttachPartition)
            prepare_to_attach(command.relation, partition_named(*action));
        else if (action->subtype == AT_AddInherit)
            refuse_child_of(castNode(RangeVar, action->def));
    }
    prepare_to_rewrite(command, own);
}

void after_alter(const AlterTableStmt &command) {
    check_rewritten_keys(command);
    const Oid table = find_own_relation(command.relation);
    if (!OidIsValid(table) || command.objtype == OBJECT_INDEX)
        return;
    for (const ListCell &cell : cells(command.cmds)) {
        const auto *action = lfirst_node(AlterTableCmd, &cell);
        switch (action->subtype) {
        case AT_AttachPartition:
            check_new_partition(command.relation, partition_named(*action));
            break;
        case AT_DisableTrig:
        case AT_DisableTrigAll:
        case AT_DisableTrigUser:
        case AT_EnableReplicaTrig:
            mark_unchecked_if_disabled(table);
            break;
        default:
            break;
        }
    }
}

// Afterwards the new table could hide its parent's name.
void before_create(const CreateStmt &command, bool is_foreign) {
    for (const ListCell &cell : cells(command.inhRelations)) {
        const auto *parent = lfirst_node(RangeVar, &cell);
        if (command.partbound == nullptr) {
            refuse_child_of(parent);
        } else if (is_foreign) {
            for (const GuardDefinition &guard : lock_guards_over(parent))
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("guard \"%s\" cannot cover a foreign partition", guard.index));
        } else if (const Oid own = find_own_relation(parent); OidIsValid(own)) {
            // The transaction may go on to fill the partition.
            for (const Oid table : table_and_ancestors(own))
                if (!guards_of(table).empty())
                    stop_passing_writers(table);
        }
    }
}

} // namespace

void before_command(Node *command) {
    if (IsA(command, RenameStmt))
        follow_rename(*castNode(RenameStmt, command));
    else if (IsA(command, DropStmt))
        refuse_drop(*castNode(DropStmt, command));
    else if (IsA(command, AlterTableStmt))
        before_alter(*castNode(AlterTableStmt, command));
    else if (IsA(command, CreateStmt))
        before_create(*castNode(CreateStmt, command), false);
    else if (IsA(command, CreateForeignTableStmt))
        before_create(castNode(CreateForeignTableStmt, command)->base, true);
    else if (IsA(command, CreateSchemaStmt))
        for (const ListCell &element : cells(castNode(CreateSchemaStmt, command)->schemaElts))
            if (IsA(lfirst(&element), CreateStmt))
                before_create(*lfirst_node(CreateStmt, &element), false);
}

void after_command(Node *command) {
    if (IsA(command, AlterTableStmt))
        after_alter(*castNode(AlterTableStmt, command));
}

// Only its deleted row in pg_index still tells the table of a dropped index.
void after_drops(std::span<const DroppedRelation> relations) {
    for (const DroppedRelation &dropped : relations)
        CatalogRows{IndexRelationId, IndexRelidIndexId, Anum_pg_index_indexrelid, dropped.oid,
                    SnapshotAny}
            .for_each([&](HeapTuple row, TupleDesc) {
                const Oid table = reinterpret_cast<Form_pg_index>(GETSTRUCT(row))->indrelid;
                if (const auto guard = guard_on(table, dropped.name);
                    guard && !OidIsValid(find_index(table, dropped.name)))
                    raise_index_is_guarded(*guard);
            });
}

} // namespace advisory_ingest::guard
