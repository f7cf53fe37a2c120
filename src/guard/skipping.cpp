#include "guard/skipping.h"

#include "catalog/indexes.h"
#include "catalog/inheritance.h"
#include "duplicates/duplicates.h"
#include "server/rights.h"

namespace advisory_ingest::guard {

namespace {

// It blocks nobody. Unlike a variable, it is forgotten at just the right rollback.
LockId leaving_mark(Oid table) {
    return {LockKind::guard_partitions, table, 1};
}

bool is_truncated_by_us(const Partition &partition) {
    LOCKTAG tag;
    SET_LOCKTAG_RELATION(tag, MyDatabaseId, partition.table);
    return compat::lock_held_by_me(tag, AccessExclusiveLock) &&
           compat::has_new_file(partition.table);
}

// With a statement that names that table.
bool may_insert_key(Oid table, const GuardDefinition &guard) {
    Vector<AttrNumber> columns;
    if (may_insert(table) && pg_class_aclcheck(table, GetUserId(), ACL_INSERT) != ACLCHECK_OK)
        for (const AttrNumber read : KeySql(find_index(guard.table, guard.index)).columns_read)
            columns.push_back(read > 0 ? get_attnum(table, get_attname(guard.table, read, false))
                                       : read);
    return may_insert(table, columns) &&
           compat::may_use_schema(get_rel_namespace(table), GetUserId());
}

// The statement may name the partition or any table above it. A writer who could insert the row
// through one of them could learn of its key there. Null if no policy has a say.
Expr *insert_condition(Relation partition, const GuardDefinition &guard) {
    const Vector<Oid> tables = table_and_ancestors(RelationGetRelid(partition));
    const auto is_open = [&](Oid table) {
        return may_insert_key(table, guard) && !policies_apply(table);
    };
    if (std::ranges::none_of(tables, policies_apply) || std::ranges::any_of(tables, is_open))
        return nullptr;
    List *conditions = lappend(NIL, makeBoolConst(false, false));
    for (const Oid table : tables) {
        if (!may_insert_key(table, guard))
            continue;
        Relation named = table_open(table, AccessShareLock);
        if (policies_apply(table))
            conditions = list_concat(
                conditions,
                map_partition_varattnos(lappend(NIL, policy_condition(named, ACL_INSERT_CHR)), 1,
                                        partition, named));
        table_close(named, NoLock);
    }
    return make_orclause(conditions);
}

ExecutorEnd_hook_type next_executor_end = nullptr;
List *skippers = NIL; // of the running statements

} // namespace

void note_partition_leaving(Oid table) {
    locks::acquire(leaving_mark(table), ShareLock);
}

const char *obstacle_to_skipping(const GuardDefinition &guard, const KeyedTable &table) {
    if (IsLogicalWorker() || may_be_restoring())
        return "a subscription or a restore brings stored rows";
    if ((locks::is_held(leaving_mark(guard.table), ShareLock) ||
         std::ranges::any_of(copy_of<Partition>(table.partitions().partitions),
                             is_truncated_by_us)) &&
        !guard.is_clean())
        return "the transaction has truncated the table or removed a partition, and the guard is "
               "not clean";
    return nullptr;
}

Skipper::Skipper(const GuardDefinition &guard, const KeyedTable &table, Relation partition)
    : guard_(guard), has_obstacle_(obstacle_to_skipping(guard, table) != nullptr) {
    partition_ = makeNode(ResultRelInfo);
    InitResultRelInfo(partition_, partition, 0, nullptr, 0);
    if (const TupleConstr *constraints = RelationGetDescr(partition)->constr;
        constraints != nullptr && constraints->has_generated_stored)
        generated_ = MakeSingleTupleTableSlot(CreateTupleDescCopy(RelationGetDescr(partition)),
                                              &TTSOpsVirtual);
    if (Expr *condition = insert_condition(partition, guard))
        policy_ = create<RowExpression>(partition, condition);

    // The library is loaded too late for any earlier hook of the connection's first statement.
    if (next_executor_end == nullptr) {
        next_executor_end = ExecutorEnd_hook != nullptr ? ExecutorEnd_hook : standard_ExecutorEnd;
        ExecutorEnd_hook = check_statement;
    }
    on_reset(
        statement_, [](void *ended) { skippers = list_delete_ptr(skippers, ended); }, this);
    in_context(TopMemoryContext, [&] { skippers = lappend(skippers, this); });
}

bool Skipper::try_skip(TupleTableSlot *row) {
    if (has_obstacle_)
        return false;
    Relation relation = partition_->ri_RelationDesc;
    ResetPerTupleExprContext(executor_);
    if (generated_ != nullptr) {
        row = ExecCopySlot(generated_, row);
        row->tts_tableOid = RelationGetRelid(relation);
        ExecComputeStoredGenerated(partition_, executor_, row, CMD_INSERT);
    }
    slot_getallattrs(row);
    if ((policy_ != nullptr &&
         !policy_->is_true(row->tts_values, row->tts_isnull, RelationGetRelid(relation))) ||
        (relation->rd_rel->relispartition &&
         !ExecPartitionCheck(partition_, row, executor_, false)))
        return false;
    if (RelationGetDescr(relation)->constr != nullptr)
        ExecConstraints(partition_, row, executor_);
    return has_skipped_ = true;
}

void Skipper::check_statement(QueryDesc *query) {
    for (const Skipper *each : items<Skipper>(skippers)) {
        if (!each->has_skipped_ || each->statement_ != query->estate->es_query_cxt)
            continue;
        for (const Oid changed : oids(compat::tables_changed_by(*query->plannedstmt)))
            if (table_and_ancestors(changed).back() ==
                    table_and_ancestors(each->guard_.table).back() ||
                contains(ancestors_of(each->guard_.table), changed))
                ereport(ERROR, errcode(ERRCODE_UNIQUE_VIOLATION),
                        errmsg("duplicate key value violates unique constraint \"%s\"",
                               each->guard_.index),
                        errdetail("A guard skips no row of a statement that can also update or "
                                  "delete rows of its table."),
                        errhint("Insert in a statement of its own, or set the guard to 'error'."),
                        err_generic_string(PG_DIAG_CONSTRAINT_NAME, each->guard_.index));
    }
    next_executor_end(query);
}

} // namespace advisory_ingest::guard
