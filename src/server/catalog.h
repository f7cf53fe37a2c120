// Reading the system catalogs.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

template <typename Fields>
const Fields &fields_of(HeapTuple row) {
    return *reinterpret_cast<const Fields *>(GETSTRUCT(row));
}

// A fixed field of an object's row. Nothing if there is no such object.
template <typename Fields, typename T>
std::optional<T> catalog_field(SysCacheIdentifier cache, Oid object, T Fields::*field) {
    HeapTuple row = SearchSysCache1(cache, ObjectIdGetDatum(object));
    if (row == nullptr)
        return std::nullopt;
    const T value = fields_of<Fields>(row).*field;
    ReleaseSysCache(row);
    return value;
}

// Without the cost of opening the relation.
template <typename T>
std::optional<T> class_field(Oid relation, T FormData_pg_class::*field) {
    return catalog_field(RELOID, relation, field);
}

// Any field of a row of that cache's catalog. Nothing if it or the row is null.
inline std::optional<Datum> varying_field(SysCacheIdentifier cache, HeapTuple row, int column) {
    bool is_null = row == nullptr;
    const Datum value = is_null ? 0 : SysCacheGetAttr(cache, row, column, &is_null);
    return is_null ? std::nullopt : std::optional(value);
}

// All but the dropped ones.
inline Vector<Form_pg_attribute> live_columns(TupleDesc description) {
    Vector<Form_pg_attribute> columns;
    for (int i = 0; i < description->natts; i++)
        if (!TupleDescAttr(description, i)->attisdropped)
            columns.push_back(TupleDescAttr(description, i));
    return columns;
}

// Whether an index has no expression and no predicate. Fetching those would evaluate their constant
// parts, and so run the owner's code as the caller.
inline bool is_plain_index(Relation index) {
    return heap_attisnull(index->rd_indextuple, Anum_pg_index_indexprs, nullptr) &&
           heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, nullptr);
}

inline FmgrInfo *look_up_function(Oid function) {
    auto *info = create<FmgrInfo>();
    fmgr_info(function, info);
    return info;
}

// InvalidOid if there is no such relation.
inline Oid owner_of(Oid relation) {
    return class_field(relation, &FormData_pg_class::relowner).value_or(InvalidOid);
}

// The rows of a catalog in which the first column of an index holds an OID.
template <typename Fields>
struct CatalogRows {
    Oid catalog;
    Oid index;
    AttrNumber column;
    Oid value;
    Snapshot snapshot = nullptr; // by default, that of the catalogs

    // Calls visit(the row's fixed fields, the row).
    template <typename Visit>
    void for_each(Visit visit) const {
        ScanKeyData key;
        ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(value));
        Relation relation = table_open(catalog, AccessShareLock);
        SysScanDesc scan = systable_beginscan(relation, index, true, snapshot, 1, &key);
        while (HeapTuple row = systable_getnext(scan)) {
            CHECK_FOR_INTERRUPTS();
            visit(fields_of<Fields>(row), row);
        }
        systable_endscan(scan);
        table_close(relation, AccessShareLock);
    }

    // Copies of the rows' fixed fields.
    Vector<Fields> all() const {
        Vector<Fields> rows;
        for_each([&](const Fields &fields, HeapTuple) { rows.push_back(fields); });
        return rows;
    }
};

inline CatalogRows<FormData_pg_index> indexes_of(Oid table, Snapshot snapshot = nullptr) {
    return {IndexRelationId, IndexIndrelidIndexId, Anum_pg_index_indrelid, table, snapshot};
}

inline CatalogRows<FormData_pg_index> index_row(Oid index, Snapshot snapshot) {
    return {IndexRelationId, IndexRelidIndexId, Anum_pg_index_indexrelid, index, snapshot};
}

inline CatalogRows<FormData_pg_inherits> parents_of(Oid relation, Snapshot snapshot = nullptr) {
    return {InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid, relation,
            snapshot};
}

inline CatalogRows<FormData_pg_trigger> triggers_of(Oid table, Snapshot snapshot = nullptr) {
    return {TriggerRelationId, TriggerRelidNameIndexId, Anum_pg_trigger_tgrelid, table, snapshot};
}

inline CatalogRows<FormData_pg_trigger> trigger_row(Oid trigger, Snapshot snapshot = nullptr) {
    return {TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid, trigger, snapshot};
}

// A field of a catalog that has no cache. It must not be null.
Datum uncached_field(Oid catalog, HeapTuple row, AttrNumber column);
Vector<const char *> trigger_arguments(HeapTuple trigger);

// The objects of one catalog that depend on an object or on a part of it.
Vector<Oid> dependents_of(ObjectAddress object, Oid catalog);

// The table first. Leaves out the children of plain inheritance.
inline Vector<Oid> table_and_partitions(Oid table, LOCKMODE mode) {
    return get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE
               ? oids(find_all_inheritors(table, mode, nullptr))
               : Vector{table};
}

} // namespace advisory_ingest
