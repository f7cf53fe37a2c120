#include "guard/guard_ddl.h"

#include "guard/keyed_table.h"
#include "server/list.h"

namespace advisory_ingest::guard {

namespace {

// The default lock on the index holds off a rename.
Oid lock_own_table(Oid index, LOCKMODE mode, LOCKMODE index_mode = ShareUpdateExclusiveLock) {
    const Oid table = table_of_index(index);
    if (!compat::owns_relation(table, GetUserId()))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(table));
    LockRelationOid(table, mode);
    LockRelationOid(index, index_mode);
    return table_of_index(index);
}

// Not cached: DDL is about to outdate it. Raises if the guard cannot cover the table.
const KeyedTable &open_keyed_table(const Definition &guard, Oid index) {
    return *create<KeyedTable>(*create<Dependencies>(), guard.table, index, guard.index);
}

KeyMaker key_maker(const Definition &guard, Oid index, Relation partition,
                   decltype(KeyExpressions::of) read) {
    Relation table = table_open(guard.table, NoLock);
    Relation index_relation = index_open(index, NoLock);
    const KeyExpressions expressions = read(index_relation, table, partition);
    index_close(index_relation, NoLock);
    table_close(table, NoLock);
    return {expressions, guard.nulls_distinct};
}

bool is_unique(Oid index) {
    Relation relation = index_open(index, NoLock);
    const bool unique = relation->rd_index->indisunique;
    index_close(relation, NoLock);
    return unique;
}

void check_guardable(const Definition &guard, Oid index) {
    Relation table = table_open(guard.table, NoLock);
    if (table->rd_rel->relkind == RELKIND_MATVIEW)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not a table", RelationGetRelationName(table)));
    if (!is_complete(index))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("index \"%s\" is not valid", guard.index),
                errhint("Reindex it, or attach an index for each partition."));
    if (is_unique(index))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("index \"%s\" is unique, and needs no guard", guard.index));
    if (guard.on_duplicate == OnDuplicate::skip && table->rd_rel->relispartition)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a guard on partition \"%s\" cannot skip duplicates",
                       RelationGetRelationName(table)),
                errdetail("A row that moves in from another partition would be lost."),
                errhint("Guard an index of the partitioned table."));
    open_keyed_table(guard, index);
    key_maker(guard, index, table, KeyExpressions::of);
    table_close(table, NoLock);
}

Oid find_own_relation(const RangeVar *name) {
    const Oid relation = name != nullptr ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;
    return OidIsValid(relation) && compat::owns_relation(relation, GetUserId()) ? relation
                                                                                : InvalidOid;
}

std::optional<Definition> find_own_guard(const RangeVar *name) {
    const Oid index = find_own_relation(name);
    const Oid table = OidIsValid(index) ? IndexGetRelation(index, true) : InvalidOid;
    if (!OidIsValid(table))
        return std::nullopt;
    // Waits for a guard that is being set, but leaves the order of the command's own locks alone.
    LockRelationOid(index, ShareUpdateExclusiveLock);
    UnlockRelationOid(index, ShareUpdateExclusiveLock);
    const char *index_name = get_rel_name(index);
    return index_name != nullptr ? guard_on(table, index_name) : std::nullopt;
}

void follow_rename(const RenameStmt &command) {
    if (command.renameType != OBJECT_INDEX && command.renameType != OBJECT_TABLE)
        return;
    if (std::optional<Definition> guard = find_own_guard(command.relation)) {
        guard->index = command.newname;
        guard->write();
    }
}

// DROP INDEX CONCURRENTLY has committed its damage by the time that sql_drop fires.
void refuse_drop(const DropStmt &command) {
    if (command.removeType == OBJECT_INDEX)
        for (const ListCell &cell : cells(command.objects))
            if (const auto guard =
                    find_own_guard(makeRangeVarFromNameList(lfirst_node(List, &cell))))
                ereport(ERROR, errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
                        errmsg("cannot drop index \"%s\" because it has a guard", guard->index),
                        errhint("Call advisory_ingest.drop_guard() first."));
}

const RangeVar *attached_table(const AlterTableStmt &command) {
    if (command.objtype != OBJECT_TABLE || list_length(command.cmds) != 1)
        return nullptr;
    const auto *action = linitial_node(AlterTableCmd, command.cmds);
    return action->subtype == AT_AttachPartition ? castNode(PartitionCmd, action->def)->name
                                                 : nullptr;
}

// The guards that cover a table's new partition, with their writers shut out.
Vector<Definition> lock_guards_over(const RangeVar *parent) {
    Vector<Definition> guards;
    const Oid own = find_own_relation(parent);
    if (!OidIsValid(own) || get_rel_relkind(own) != RELKIND_PARTITIONED_TABLE)
        return guards;
    const Vector<Oid> tables = table_and_ancestors(own);
    for (size_t i = tables.size(); i-- > 0;) {
        if (guards_of(tables[i]).empty())
            continue;
        LockRelationOid(tables[i], ShareRowExclusiveLock);
        for (const Definition &guard : guards_of(tables[i]))
            guards.push_back(guard);
    }
    return guards;
}

void require_unique_rows(const KeyedTable &table, const Definition &guard, Oid index, Oid leaf) {
    Relation relation = table_open(leaf, NoLock);
    const KeyMaker keys = key_maker(guard, index, relation, KeyExpressions::as_stored);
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
    table_close(relation, NoLock);
}

void check_new_partition(const RangeVar *parent, const RangeVar *partition) {
    for (const Definition &guard : lock_guards_over(parent)) {
        const Oid index = find_index(guard.table, guard.index);
        if (!is_complete(index))
            continue;
        const KeyedTable &table = open_keyed_table(guard, index);
        const List *new_tables =
            find_all_inheritors(RangeVarGetRelid(partition, NoLock, false), NoLock, nullptr);
        Relation guarded = table_open(guard.table, NoLock);
        const Oid owner = guarded->rd_rel->relowner;
        table_close(guarded, NoLock);
        // Index expressions are the code of the table's owner, who need not be the caller.
        with_error_context(
            [&] { errcontext("checking the rows of new partition \"%s\"", partition->relname); },
            [&] {
                as_role(owner, [&] {
                    for (const Leaf *leaf : table.leaves())
                        if (list_member_oid(new_tables, leaf->table()))
                            require_unique_rows(table, guard, index, leaf->table());
                });
            });
    }
}

bool was_built_in_this_transaction(Oid index) {
    Relation relation = index_open(index, AccessShareLock);
    const bool is_new = relation->rd_createSubid != InvalidSubTransactionId;
    index_close(relation, NoLock);
    return is_new;
}

// New values can make keys equal. The command has replaced each index that reads their column.
void doubt_rewritten_keys(const AlterTableStmt &command) {
    if (std::ranges::none_of(cells(command.cmds), [](const ListCell &cell) {
            return compat::rewrites_column(lfirst_node(AlterTableCmd, &cell)->subtype);
        }))
        return;
    const Oid own = find_own_relation(command.relation);
    const List *tables = OidIsValid(own) ? find_all_inheritors(own, NoLock, nullptr) : NIL;
    for (const ListCell &cell : cells(tables))
        for (const Definition &guard : guards_of(lfirst_oid(&cell)))
            if (const Oid index = find_index(guard.table, guard.index);
                OidIsValid(index) && was_built_in_this_transaction(index))
                guard.forget_progress();
}

} // namespace

Oid table_of_index(Oid index) {
    if (get_rel_name(index) == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index with OID %u does not exist", index));
    if (!is_index(index))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not an index", get_rel_name(index)),
                errhint("Create an index on the key, and name that."));
    return IndexGetRelation(index, false);
}

void set_guard(Oid index, OnDuplicate on_duplicate, bool nulls_distinct) {
    const Oid table = lock_own_table(index, ShareRowExclusiveLock);
    const char *name = get_rel_name(index);
    const std::optional<Definition> existing = guard_on(table, name);
    const Definition guard{table, existing ? existing->trigger : unused_trigger_name(table, name),
                           name, on_duplicate, nulls_distinct};
    check_guardable(guard, index);
    guard.write();
    // More rows may now count as equal, or the triggers may have been off.
    guard.forget_progress();
}

void drop_guard(Oid index, bool if_exists) {
    const Oid table = lock_own_table(index, AccessShareLock);
    if (const std::optional<Definition> guard = guard_on(table, get_rel_name(index)))
        guard->erase();
    else
        ereport(if_exists ? NOTICE : ERROR, errcode(if_exists ? 0 : ERRCODE_UNDEFINED_OBJECT),
                errmsg("index \"%s\" has no guard%s", get_rel_name(index),
                       if_exists ? ", skipping" : ""));
}

size_t map_guard(Oid index) {
    const Oid table = lock_own_table(index, RowExclusiveLock, AccessShareLock);
    PreventCommandDuringRecovery("map_guard()");
    const char *name = get_rel_name(index);
    if (!guard_on(table, name))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index \"%s\" has no guard", name));
    for (;;) {
        CHECK_FOR_INTERRUPTS();
        const KeyedTable &guarded = KeyedTable::open(table, index, name);
        guarded.lock_for_writing();
        KeyMap *map = guarded.map();
        if (map == nullptr)
            return 0;
        if (!map->fill_some())
            return map->unmapped_count();
    }
}

void before_command(Node *command) {
    if (IsA(command, RenameStmt)) {
        follow_rename(*castNode(RenameStmt, command));
    } else if (IsA(command, DropStmt)) {
        refuse_drop(*castNode(DropStmt, command));
    } else if (IsA(command, AlterTableStmt)) {
        // Before the command locks partitions, which a writer may be about to probe.
        if (const auto *alter = castNode(AlterTableStmt, command); attached_table(*alter))
            lock_guards_over(alter->relation);
    }
}

void after_command(Node *command) {
    if (IsA(command, AlterTableStmt)) {
        const auto *alter = castNode(AlterTableStmt, command);
        if (const RangeVar *partition = attached_table(*alter))
            check_new_partition(alter->relation, partition);
        doubt_rewritten_keys(*alter);
    } else if (IsA(command, CreateForeignTableStmt)) {
        const CreateStmt &create = castNode(CreateForeignTableStmt, command)->base;
        if (create.partbound != nullptr)
            check_new_partition(linitial_node(RangeVar, create.inhRelations), create.relation);
    }
}

} // namespace advisory_ingest::guard
