// Every difference between the supported server versions, 15 to 18.
#pragma once

#if PG_VERSION_NUM < 150000
#error "advisory_ingest needs PostgreSQL 15 or later"
#endif

#if PG_VERSION_NUM < 160000
#undef PGDLLEXPORT
#define PGDLLEXPORT __attribute__((visibility("default")))
#endif

namespace advisory_ingest::compat {

inline Oid file_number(Relation relation) {
#if PG_VERSION_NUM >= 160000
    return relation->rd_locator.relNumber;
#else
    return relation->rd_node.relNode;
#endif
}

inline bool rewrites_column(AlterTableType action) {
#if PG_VERSION_NUM >= 170000
    return action == AT_AlterColumnType || action == AT_SetExpression;
#else
    return action == AT_AlterColumnType;
#endif
}

inline bool owns_relation(Oid relation, Oid role) {
#if PG_VERSION_NUM >= 160000
    return object_ownercheck(RelationRelationId, relation, role);
#else
    return pg_class_ownercheck(relation, role);
#endif
}

inline bool owns_schema(Oid schema, Oid role) {
#if PG_VERSION_NUM >= 160000
    return object_ownercheck(NamespaceRelationId, schema, role);
#else
    return pg_namespace_ownercheck(schema, role);
#endif
}

// Those that the statement can update or delete from.
inline List *tables_changed_by(const PlannedStmt &statement) {
#if PG_VERSION_NUM >= 160000
    using Checked = RTEPermissionInfo;
    const List *checked = statement.permInfos;
#else
    using Checked = RangeTblEntry;
    const List *checked = statement.rtable;
#endif
    List *tables = NIL;
    for (int i = 0; i < list_length(checked); i++)
        if (const auto *table = static_cast<const Checked *>(list_nth(checked, i));
            (table->requiredPerms & ACL_DELETE) != 0 || !bms_is_empty(table->updatedCols))
            tables = lappend_oid(tables, table->relid);
    return tables;
}

// Whether this transaction has truncated or rewritten a table that it has locked.
inline bool has_new_file(Oid table) {
    Relation relation = table_open(table, NoLock);
#if PG_VERSION_NUM >= 160000
    const SubTransactionId creator = relation->rd_firstRelfilelocatorSubid;
#else
    const SubTransactionId creator = relation->rd_firstRelfilenodeSubid;
#endif
    table_close(relation, NoLock);
    return creator != InvalidSubTransactionId;
}

inline bool may_become(Oid role) {
#if PG_VERSION_NUM >= 160000
    return member_can_set_role(GetUserId(), role);
#else
    return is_member_of_role(GetUserId(), role);
#endif
}

inline bool may_use_schema(Oid schema, Oid role) {
#if PG_VERSION_NUM >= 160000
    return object_aclcheck(NamespaceRelationId, schema, role, ACL_USAGE) == ACLCHECK_OK;
#else
    return pg_namespace_aclcheck(schema, role, ACL_USAGE) == ACLCHECK_OK;
#endif
}

inline bool lock_held_by_me(const LOCKTAG &tag, LOCKMODE mode) {
#if PG_VERSION_NUM >= 170000
    return LockHeldByMe(&tag, mode, false);
#else
    return LockHeldByMe(&tag, mode);
#endif
}

// The columns whose change rules out a HOT update, offset by FirstLowInvalidHeapAttributeNumber.
inline Bitmapset *hot_blocking_columns(Relation table) {
#if PG_VERSION_NUM >= 160000
    return RelationGetIndexAttrBitmap(table, INDEX_ATTR_BITMAP_HOT_BLOCKING);
#else
    return RelationGetIndexAttrBitmap(table, INDEX_ATTR_BITMAP_ALL);
#endif
}

inline IndexScanDesc begin_index_scan(Relation table, Relation index, Snapshot snapshot, int keys) {
#if PG_VERSION_NUM >= 180000
    return index_beginscan(table, index, snapshot, nullptr, keys, 0);
#else
    return index_beginscan(table, index, snapshot, keys, 0);
#endif
}

// The first leaf that can hold the key, locked for reading; InvalidBuffer if the index is empty.
inline Buffer find_btree_leaf(Relation index, BTScanInsert key) {
    Buffer leaf = InvalidBuffer;
#if PG_VERSION_NUM >= 170000
    _bt_freestack(_bt_search(index, nullptr, key, &leaf, BT_READ));
#elif PG_VERSION_NUM >= 160000
    _bt_freestack(_bt_search(index, nullptr, key, &leaf, BT_READ, nullptr));
#else
    _bt_freestack(_bt_search(index, key, &leaf, BT_READ, nullptr));
#endif
    return leaf;
}

// Both call walker(child, context) for each of the node's children, until one returns true.
inline bool walk_expression(Node *node, bool (*walker)(Node *, void *), void *context = nullptr) {
#if PG_VERSION_NUM >= 160000
    return expression_tree_walker(node, walker, context);
#else
    return expression_tree_walker(node, std::bit_cast<bool (*)()>(walker), context);
#endif
}

inline bool walk_query(Query *query, bool (*walker)(Node *, void *), void *context, int flags) {
#if PG_VERSION_NUM >= 160000
    return query_tree_walker(query, walker, context, flags);
#else
    return query_tree_walker(query, std::bit_cast<bool (*)()>(walker), context, flags);
#endif
}

// Puts the entry whose resno is a column's number, if any, in the place of that column.
inline List *replace_columns(List *expressions, List *entries) {
    auto *tree = reinterpret_cast<Node *>(expressions);
#if PG_VERSION_NUM >= 180000
    tree = ReplaceVarsFromTargetList(tree, 1, 0, nullptr, entries, 0, REPLACEVARS_CHANGE_VARNO, 1,
                                     nullptr);
#else
    tree = ReplaceVarsFromTargetList(tree, 1, 0, nullptr, entries, REPLACEVARS_CHANGE_VARNO, 1,
                                     nullptr);
#endif
    return reinterpret_cast<List *>(tree);
}

// For an expression over range table entry 1.
inline Node *expand_virtual_columns(Node *expression, [[maybe_unused]] Relation table) {
#if PG_VERSION_NUM >= 180000
    return expand_generated_columns_in_expr(expression, table, 1);
#else
    return expression;
#endif
}

inline bool has_virtual_columns([[maybe_unused]] Relation table) {
#if PG_VERSION_NUM >= 180000
    return table->rd_att->constr != nullptr && table->rd_att->constr->has_generated_virtual;
#else
    return false;
#endif
}

inline void run_executor(QueryDesc *query) {
#if PG_VERSION_NUM >= 180000
    ExecutorRun(query, ForwardScanDirection, 0);
#else
    ExecutorRun(query, ForwardScanDirection, 0, true);
#endif
}

// From 18 on, a query's output only refers to them.
inline List *grouping_expressions([[maybe_unused]] const RangeTblEntry &entry) {
#if PG_VERSION_NUM >= 180000
    return entry.groupexprs;
#else
    return NIL;
#endif
}

// Leaves the indexes to the caller.
inline void update_heap_row(Relation table, ItemPointer old_row, HeapTuple new_row) {
#if PG_VERSION_NUM >= 160000
    TU_UpdateIndexes indexes_to_update;
    simple_heap_update(table, old_row, new_row, &indexes_to_update);
#else
    simple_heap_update(table, old_row, new_row);
#endif
}

// It leaves escapes as they are.
inline JsonLexContext *make_json_lexer(std::string_view text, int encoding) {
#if PG_VERSION_NUM >= 170000
    return makeJsonLexContextCstringLen(nullptr, text.data(), text.size(), encoding, false);
#else
    return makeJsonLexContextCstringLen(const_cast<char *>(text.data()),
                                        static_cast<int>(text.size()), encoding, false);
#endif
}

inline void vacuum_delay() {
#if PG_VERSION_NUM >= 180000
    vacuum_delay_point(false);
#else
    vacuum_delay_point();
#endif
}

} // namespace advisory_ingest::compat
