#include "ledger/registry.h"

#include "ledger/storage.h"

namespace advisory_ingest {

RegistryRow RegistryRow::read(const char *kind, const char *name, Dependencies &dependencies) {
    Relation registry = table_openrv(
        makeRangeVar(pstrdup(storage_schema), psprintf("%s_registry", kind), -1), AccessShareLock);
    dependencies.add(RelationGetRelid(registry));

    ScanKeyData by_name;
    ScanKeyInit(&by_name, 1, BTEqualStrategyNumber, F_TEXTEQ, CStringGetTextDatum(name));
    // Finds the valid primary key among any copies that REINDEX CONCURRENTLY has left.
    list_free(RelationGetIndexList(registry));
    SysScanDesc scan = systable_beginscan(registry, registry->rd_pkindex,
                                          OidIsValid(registry->rd_pkindex), nullptr, 1, &by_name);
    RegistryRow result;
    if (HeapTuple row = systable_getnext(scan)) {
        result.description_ = CreateTupleDescCopy(RelationGetDescr(registry));
        result.row_ = toast_flatten_tuple(row, result.description_);
    }
    systable_endscan(scan);
    table_close(registry, AccessShareLock);

    if (result.row_ == nullptr && std::string_view(name) != "default")
        raise_unknown(kind, name);
    return result;
}

NullableDatum RegistryRow::operator[](const char *column) const {
    NullableDatum setting{0, true};
    if (row_ != nullptr)
        setting.value =
            heap_getattr(row_, SPI_fnumber(description_, column), description_, &setting.isnull);
    return setting;
}

const char *RegistryRow::string(const char *column) const {
    const NullableDatum setting = (*this)[column];
    return setting.isnull ? nullptr : TextDatumGetCString(setting.value);
}

void raise_unknown(const char *kind, const char *name) {
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("%s \"%s\" does not exist", kind, name),
            errhint("Create it with advisory_ingest.create_%s().", kind));
    pg_unreachable();
}

} // namespace advisory_ingest
