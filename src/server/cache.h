// What a connection remembers between calls about a stream, a counter or a guard.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// The relations from which a cached object was built. A change to one of them, or to any schema or
// operator class, makes the object stale.
class Dependencies {
public:
    // Call before reading anything of the relation. It is locked in that mode, to the end of the
    // transaction, now and at every later use of the object, in the order of these calls.
    void add(Oid relation, LOCKMODE mode = NoLock);

    // Takes those locks, and tells whether the object is still current under them.
    bool lock_and_check() const;
    // For those who still hold the locks of an earlier use.
    bool is_stale() const { return stale_; }
    void invalidate(Oid relation);

private:
    struct Dependency {
        Oid relation;
        LOCKMODE mode;
    };
    Vector<Dependency> relations_;
    bool stale_ = false;
};

// These are for expressions that a cached object keeps. A change to the domain, or to a function or
// domain in the expression, makes all objects stale.
void watch_domain(Oid type);
void watch_function(Oid function);
struct PlannedExpression {
    Expr *tree;
    bool uses_users_code;
};
PlannedExpression plan_and_watch(Node *tree);

namespace detail {
using BuildFunction = void *(*)(void *builder, Dependencies &);
void *cached(const void *type, std::string_view key, BuildFunction build, void *builder);
} // namespace detail

// The T known under key, which has under NAMEDATALEN bytes. If there is none, or it is stale,
// build(Dependencies &) makes one in a memory context of its own. The result stays usable until the
// transaction ends, even if a nested call replaces it.
template <typename T, typename Build>
T &cached(std::string_view key, Build build) {
    static char type;
    const auto call = [](void *builder, Dependencies &dependencies) -> void * {
        return static_cast<T *>((*static_cast<Build *>(builder))(dependencies));
    };
    return *static_cast<T *>(detail::cached(&type, key, call, &build));
}

template <typename T, typename Build>
T &cached(Oid key, Build build) {
    return cached<T>(std::string_view(reinterpret_cast<const char *>(&key), sizeof key), build);
}

} // namespace advisory_ingest
