// The library serves only the SQL objects of its own version.
#pragma once

namespace advisory_ingest {

// Raises an error that names the command to run, unless the database has this version.
void require_updated_extension();

} // namespace advisory_ingest

// Starts the definition of a function that SQL can call, whichever version the database has.
#define UNVERSIONED_SQL_FUNCTION(name)                                                             \
    extern "C" {                                                                                   \
    PGDLLEXPORT Datum name(PG_FUNCTION_ARGS);                                                      \
    PG_FUNCTION_INFO_V1(name);                                                                     \
    }                                                                                              \
    extern "C" Datum name([[maybe_unused]] PG_FUNCTION_ARGS)

// The same for one that relies on this version's objects, as nearly all do.
#define SQL_FUNCTION(name)                                                                         \
    static Datum name##_body(PG_FUNCTION_ARGS);                                                    \
    UNVERSIONED_SQL_FUNCTION(name) {                                                               \
        require_updated_extension();                                                               \
        return name##_body(fcinfo);                                                                \
    }                                                                                              \
    static Datum name##_body([[maybe_unused]] PG_FUNCTION_ARGS)
