#include "server/catalog.h"

namespace advisory_ingest {

Datum uncached_field(Oid catalog, HeapTuple row, AttrNumber column) {
    Relation table = table_open(catalog, AccessShareLock);
    bool is_null = false;
    const Datum value = heap_getattr(row, column, RelationGetDescr(table), &is_null);
    table_close(table, AccessShareLock);
    return value;
}

// Each ends with a zero byte.
Vector<const char *> trigger_arguments(HeapTuple trigger) {
    const char *next = VARDATA(
        DatumGetByteaPCopy(uncached_field(TriggerRelationId, trigger, Anum_pg_trigger_tgargs)));
    Vector<const char *> arguments;
    for (int i = 0; i < fields_of<FormData_pg_trigger>(trigger).tgnargs; i++) {
        arguments.push_back(next);
        next += strlen(next) + 1;
    }
    return arguments;
}

Vector<Oid> dependents_of(ObjectAddress object, Oid catalog) {
    std::array<ScanKeyData, 2> keys{};
    ScanKeyInit(keys.data(), Anum_pg_depend_refclassid, BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(object.classId));
    ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(object.objectId));
    Relation dependencies = table_open(DependRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(dependencies, DependReferenceIndexId, true, nullptr,
                                          keys.size(), keys.data());
    Vector<Oid> dependents;
    while (HeapTuple row = systable_getnext(scan))
        if (const auto &found = fields_of<FormData_pg_depend>(row); found.classid == catalog)
            dependents.push_back(found.objid);
    systable_endscan(scan);
    table_close(dependencies, AccessShareLock);
    return dependents;
}

} // namespace advisory_ingest
