// Reading the system catalogs.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// The row of an object that the caller has locked. Needs ReleaseSysCache.
inline HeapTuple catalog_row(SysCacheIdentifier cache, Oid object) {
    HeapTuple row = SearchSysCache1(cache, ObjectIdGetDatum(object));
    if (row == nullptr)
        elog(ERROR, "cache lookup failed for object %u", object);
    return row;
}

// A field of a relation's row in pg_class, without the cost of opening the relation. Nothing if
// there is no such relation.
template <typename T>
std::optional<T> class_field(Oid relation, T FormData_pg_class::*field) {
    HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(relation));
    if (row == nullptr)
        return std::nullopt;
    const T value = reinterpret_cast<Form_pg_class>(GETSTRUCT(row))->*field;
    ReleaseSysCache(row);
    return value;
}

// Whether an index has no expression and no predicate. Fetching those would evaluate their constant
// parts, and so run the owner's code as the caller.
inline bool is_plain_index(Relation index) {
    return heap_attisnull(index->rd_indextuple, Anum_pg_index_indexprs, nullptr) &&
           heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, nullptr);
}

// InvalidOid if there is no such relation.
inline Oid owner_of(Oid relation) {
    return class_field(relation, &FormData_pg_class::relowner).value_or(InvalidOid);
}

// The rows of a catalog in which the first column of an index, or with no index any column, holds
// an OID.
struct CatalogRows {
    Oid catalog;
    Oid index;
    AttrNumber column;
    Oid value;
    Snapshot snapshot = nullptr; // by default, that of the catalogs

    // Calls visit(row, the catalog's description).
    template <typename Visit>
    void for_each(Visit visit) const {
        ScanKeyData key;
        ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
        Relation relation = table_open(catalog, AccessShareLock);
        SysScanDesc scan =
            systable_beginscan(relation, index, OidIsValid(index), snapshot, 1, &key);
        while (HeapTuple row = systable_getnext(scan))
            visit(row, RelationGetDescr(relation));
        systable_endscan(scan);
        table_close(relation, AccessShareLock);
    }

    // Calls visit(the row's fixed fields, the row).
    template <typename Fields, typename Visit>
    void for_each_as(Visit visit) const {
        for_each([&](HeapTuple row, TupleDesc) {
            CHECK_FOR_INTERRUPTS();
            visit(*reinterpret_cast<const Fields *>(GETSTRUCT(row)), row);
        });
    }

    // Copies of the rows' fixed fields.
    template <typename Fields>
    Vector<Fields> all() const {
        Vector<Fields> rows;
        for_each_as<Fields>([&](const Fields &fields, HeapTuple) { rows.push_back(fields); });
        return rows;
    }
};

inline CatalogRows indexes_of(Oid table, Snapshot snapshot = nullptr) {
    return {IndexRelationId, IndexIndrelidIndexId, Anum_pg_index_indrelid, table, snapshot};
}

inline CatalogRows index_row(Oid index, Snapshot snapshot) {
    return {IndexRelationId, IndexRelidIndexId, Anum_pg_index_indexrelid, index, snapshot};
}

inline CatalogRows parents_of(Oid relation, Snapshot snapshot = nullptr) {
    return {InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid, relation,
            snapshot};
}

inline CatalogRows triggers_of(Oid table, Snapshot snapshot = nullptr) {
    return {TriggerRelationId, TriggerRelidNameIndexId, Anum_pg_trigger_tgrelid, table, snapshot};
}

Vector<const char *> trigger_arguments(HeapTuple trigger, TupleDesc description);

// The objects of one catalog that depend on an object or on a part of it.
Vector<Oid> dependents_of(ObjectAddress object, Oid catalog);

// The table first. Leaves out the children of plain inheritance.
inline const List *table_and_partitions(Oid table, LOCKMODE mode) {
    return get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE
               ? find_all_inheritors(table, mode, nullptr)
               : lappend_oid(NIL, table);
}

} // namespace advisory_ingest
