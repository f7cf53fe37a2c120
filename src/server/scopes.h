// Scopes that the server unwinds by itself on an error, in place of destructors.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// Runs body; messages raised meanwhile get the line that describe() gives to errcontext().
template <typename Describe, typename Body>
void with_error_context(Describe describe, Body body) {
    ErrorContextCallback frame{error_context_stack,
                               [](void *argument) { (*static_cast<Describe *>(argument))(); },
                               &describe};
    error_context_stack = &frame;
    body();
    error_context_stack = frame.previous;
}

// Until the end of the innermost of the scopes below.
inline void set_locally(const char *name, const char *value) {
    set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

// Runs body with only the server's own schema on search_path, and undoes any settings that it
// makes.
template <typename Body>
void with_fixed_search_path(Body body) {
    const int settings_level = NewGUCNestLevel();
    set_locally("search_path", "pg_catalog, pg_temp");
    body();
    AtEOXact_GUC(false, settings_level);
}

// Runs body with values printed in a form that no setting changes or can misread.
template <typename Body>
void with_exact_values(Body body) {
    const int settings_level = NewGUCNestLevel();
    for (const auto &[name, value] :
         {std::pair("DateStyle", "ISO"), std::pair("IntervalStyle", "postgres"),
          std::pair("TimeZone", "UTC"), std::pair("extra_float_digits", "3"),
          std::pair("bytea_output", "hex")})
        set_locally(name, value);
    body();
    AtEOXact_GUC(false, settings_level);
}

// For printing an expression that is to be read again: names get their schemas too.
template <typename Body>
void with_exact_output(Body body) {
    with_fixed_search_path([&] { with_exact_values(body); });
}

// Runs body with the rights of role, which lends them without trusting the caller's session.
template <typename Body>
void as_role(Oid role, Body body, int more_flags = 0) {
    Oid caller = InvalidOid;
    int flags = 0;
    GetUserIdAndSecContext(&caller, &flags);
    SetUserIdAndSecContext(role, flags | more_flags | SECURITY_LOCAL_USERID_CHANGE |
                                     SECURITY_RESTRICTED_OPERATION);
    // The role's triggers and functions must not look up names where the caller says.
    with_fixed_search_path(body);
    SetUserIdAndSecContext(caller, flags);
}

// For the code of an object's owner, which somebody with more rights must not run as themselves.
// A caller who could not become the owner stays as they are, since their own code may run too.
template <typename Body>
void as_owner(Oid owner, Body body) {
    if (owner == GetUserId() || !compat::may_become(owner))
        body();
    else
        as_role(owner, body);
}

// Runs body in a subtransaction, which is kept if body returns true and undone otherwise. An error
// whose SQLSTATE passes is_expected is returned; any other is raised again. What body allocates
// stays in the caller's context.
template <typename IsExpected, typename Body>
ErrorData *in_subtransaction(IsExpected is_expected, Body body) {
    MemoryContext context = CurrentMemoryContext;
    ResourceOwner owner = CurrentResourceOwner;
    ErrorData *volatile error = nullptr;

    BeginInternalSubTransaction(nullptr);
    MemoryContextSwitchTo(context);
    PG_TRY();
    {
        if (body())
            ReleaseCurrentSubTransaction();
        else
            RollbackAndReleaseCurrentSubTransaction();
    }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);
        error = CopyErrorData();
        FlushErrorState();
        RollbackAndReleaseCurrentSubTransaction();
    }
    PG_END_TRY();
    MemoryContextSwitchTo(context);
    CurrentResourceOwner = owner;

    if (error != nullptr && !is_expected(error->sqlerrcode))
        ReThrowError(error);
    return error;
}

} // namespace advisory_ingest
