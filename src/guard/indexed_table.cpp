#include "guard/indexed_table.h"

#include "guard/definition.h"
#include "server/catalog.h"
#include "server/list.h"
#include "server/rights.h"

namespace advisory_ingest::guard {

namespace {

[[noreturn]] void raise_not_btree(Oid index) {
    ereport(
        ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
        errmsg("%s is not a B-tree index", value_as_text(ObjectIdGetDatum(index), REGCLASSOID)));
    pg_unreachable();
}

Vector<AttrNumber> columns_of(const KeyExpressions &key) {
    Bitmapset *members = nullptr;
    pull_varattnos(reinterpret_cast<Node *>(key.columns), 1, &members);
    pull_varattnos(reinterpret_cast<Node *>(key.predicate), 1, &members);
    Vector<AttrNumber> columns;
    for (int member = -1; (member = bms_next_member(members, member)) >= 0;)
        columns.push_back(static_cast<AttrNumber>(member + FirstLowInvalidHeapAttributeNumber));
    return columns;
}

void require_right_to_read(Relation table, Relation index) {
    const Oid id = RelationGetRelid(table);
    // Raises without USAGE.
    LookupExplicitNamespace(get_namespace_name(RelationGetNamespace(table)), false);
    if (!may_select(id, columns_of(KeyExpressions::as_stored(index, table, table))))
        aclcheck_error(ACLCHECK_NO_PRIV, get_relkind_objtype(table->rd_rel->relkind),
                       RelationGetRelationName(table));
    if (check_enable_rls(id, InvalidOid, true) == RLS_ENABLED)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("row security could hide duplicates in table \"%s\"",
                       RelationGetRelationName(table)),
                errhint("Use a role to which the table's policies do not apply."));
}

// What the planner and the executor would refuse.
void require_readable_rows(Relation leaf) {
    const char *name = RelationGetRelationName(leaf);
    if (leaf->rd_rel->relkind == RELKIND_FOREIGN_TABLE)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot look for duplicates in foreign table \"%s\"", name));
    if (RELATION_IS_OTHER_TEMP(leaf))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot read temporary table \"%s\" of another session", name));
    if (!RelationIsPermanent(leaf) && RecoveryInProgress())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot read unlogged table \"%s\" during recovery", name));
    if (!RelationIsScannable(leaf))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("materialized view \"%s\" has not been populated", name));
}

} // namespace

IndexedTable::IndexedTable(Oid index) {
    // Either can be dropped while we wait for its lock.
    const Oid table = IndexGetRelation(index, true);
    table_ = OidIsValid(table) ? try_table_open(table, AccessShareLock) : nullptr;
    index_ = table_ != nullptr ? try_relation_open(index, AccessShareLock) : nullptr;
    if (index_ == nullptr || index_->rd_rel->relam != BTREE_AM_OID)
        raise_not_btree(index);
    require_right_to_read(table_, index_);

    const std::optional<Definition> guard = guard_on(table, RelationGetRelationName(index_));
    nulls_distinct_ = guard ? guard->nulls_distinct : !index_->rd_index->indnullsnotdistinct;

    // An index does not cover the children of plain inheritance.
    for (const ListCell &cell : cells(table_and_partitions(table, AccessShareLock)))
        if (get_rel_relkind(cell.oid_value) != RELKIND_PARTITIONED_TABLE) {
            leaves_.push_back(table_open(cell.oid_value, NoLock));
            require_readable_rows(leaves_.back());
        }
}

void IndexedTable::close() const {
    for (Relation leaf : leaves_)
        table_close(leaf, NoLock);
    relation_close(index_, NoLock);
    table_close(table_, NoLock);
}

TupleDesc IndexedTable::key_description() const {
    TupleDesc description = CreateTemplateTupleDesc(IndexRelationGetNumberOfKeyAttributes(index_));
    for (int i = 0; i < description->natts; i++) {
        const Oid type = get_typtype(index_->rd_opcintype[i]) == TYPTYPE_PSEUDO
                             ? TupleDescAttr(RelationGetDescr(index_), i)->atttypid
                             : index_->rd_opcintype[i];
        TupleDescInitEntry(description, static_cast<AttrNumber>(i + 1), nullptr, type, -1, 0);
    }
    return description;
}

uint64 IndexedTable::bytes() const {
    uint64 total = 0;
    for (Relation leaf : leaves_)
        total += table_relation_size(leaf, MAIN_FORKNUM);
    return total;
}

} // namespace advisory_ingest::guard
