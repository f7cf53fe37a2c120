// The tables that hold the settings of streams and counters: advisory_ingest.<kind>_registry.
#pragma once

#include "server/cache.h"

namespace advisory_ingest {

class RegistryRow {
public:
    // The latest committed row of that name, whatever the transaction's snapshot. The name
    // "default" needs no row; without one all its settings are null. Raises for any other unknown
    // name.
    static RegistryRow read(const char *kind, const char *name, Dependencies &dependencies);

    NullableDatum operator[](const char *column) const;
    // Null if the setting is.
    const char *string(const char *column) const;

private:
    HeapTuple row_ = nullptr;
    TupleDesc description_ = nullptr;
};

[[noreturn]] void raise_unknown(const char *kind, const char *name);

// The cached stream or counter whose name is that text; load(name, dependencies) makes it.
template <typename T, typename Load>
T &cached_by_name(const char *kind, Datum name, Load load) {
    const text *flat = DatumGetTextPP(name);
    const std::string_view key(VARDATA_ANY(flat), VARSIZE_ANY_EXHDR(flat));
    if (key.size() >= NAMEDATALEN)
        raise_unknown(kind, TextDatumGetCString(name));
    return cached<T>(key, [&](Dependencies &dependencies) {
        return load(TextDatumGetCString(name), dependencies);
    });
}

} // namespace advisory_ingest
