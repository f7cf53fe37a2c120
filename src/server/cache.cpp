#include "server/cache.h"

#include "server/catalog.h"

namespace advisory_ingest {

namespace {

// A relation by its OID, or a row of a system cache by that cache and its hash value.
struct Watched {
    int cache;
    uint32 object;
};
constexpr int relation_cache = -1;

// What a current object may depend on. Most invalidations are for others, and so need no walk over
// all objects.
HTAB *watched() {
    static HTAB *all = create_hash_table<Watched>(TopMemoryContext);
    return all;
}

void watch(Watched object) {
    hash_search(watched(), &object, HASH_ENTER, nullptr);
}

bool stop_watching(Watched object) {
    return hash_search(watched(), &object, HASH_REMOVE, nullptr) != nullptr;
}

// The executor reads a domain's constraints once, when it sets an expression up.
// NOLINTNEXTLINE(misc-no-recursion): the walker checks the stack.
bool watch_domains_in(Node *node, void *) {
    if (node != nullptr && IsA(node, CoerceToDomain))
        watch_domain(castNode(CoerceToDomain, node)->resulttype);
    return compat::walk_expression(node, watch_domains_in);
}

} // namespace

void watch_domain(Oid type) {
    while (get_typtype(type) == TYPTYPE_DOMAIN) {
        watch({TYPEOID, GetSysCacheHashValue1(TYPEOID, ObjectIdGetDatum(type))});
        type = catalog_field(TYPEOID, type, &FormData_pg_type::typbasetype).value_or(InvalidOid);
    }
}

void watch_function(Oid function) {
    if (function >= FirstUnpinnedObjectId)
        watch({PROCOID, GetSysCacheHashValue1(PROCOID, ObjectIdGetDatum(function))});
}

PlannedExpression plan_and_watch(Node *tree) {
    watch_domains_in(tree, nullptr);
    List *relations = NIL;
    List *users_code = NIL;
    Expr *planned =
        expression_planner_with_deps(reinterpret_cast<Expr *>(tree), &relations, &users_code);
    for (const PlanInvalItem *item : items<PlanInvalItem>(users_code))
        watch({item->cacheId, item->hashValue});
    return {planned, users_code != NIL};
}

void Dependencies::add(Oid relation, LOCKMODE mode) {
    // Locking first lets in the changes that precede this build without making it stale.
    if (mode != NoLock)
        LockRelationOid(relation, mode);
    watch({relation_cache, relation});
    relations_.push_back({relation, mode});
}

bool Dependencies::lock_and_check() const {
    // Locks that are held already would let in no news, and settings change under no lock at all.
    AcceptInvalidationMessages();
    for (const Dependency &dependency : relations_)
        if (dependency.mode != NoLock && !stale_)
            LockRelationOid(dependency.relation, dependency.mode);
    return !stale_;
}

void Dependencies::invalidate(Oid relation) {
    stale_ =
        stale_ || !OidIsValid(relation) || contains(relations_, relation, &Dependency::relation);
}

namespace {

struct Key {
    const void *type;
    std::array<char, NAMEDATALEN> name;
};

struct Slot {
    Key key;
    MemoryContext context;
    Dependencies *dependencies; // lives in context
    void *object;               // null while it is being built
};

HTAB *slots = nullptr;
bool has_stale_slots = false;

// Only marks: an invalidation can arrive while the object is in use.
void invalidate(Oid relation) {
    if (OidIsValid(relation) && !stop_watching({relation_cache, relation}))
        return;
    for_each_entry<Slot>(slots, [&](Slot &slot) {
        if (slot.dependencies != nullptr) {
            slot.dependencies->invalidate(relation);
            has_stale_slots |= slot.dependencies->is_stale();
        }
    });
}

void create_slots() {
    slots = create_hash_table<Slot, Key>(TopMemoryContext);
    CacheRegisterRelcacheCallback([](Datum, Oid relation) { invalidate(relation); }, 0);
    for (const SysCacheIdentifier catalog : {NAMESPACEOID, CLAOID})
        CacheRegisterSyscacheCallback(
            catalog, [](Datum, int, uint32) { invalidate(InvalidOid); }, 0);
    // A hash value of 0 stands for all rows.
    const auto invalidate_if_watched = [](Datum, int cache, uint32 row) {
        if (row == 0 || stop_watching({cache, row}))
            invalidate(InvalidOid);
    };
    for (const SysCacheIdentifier catalog : {PROCOID, TYPEOID})
        CacheRegisterSyscacheCallback(catalog, invalidate_if_watched, 0);
}

void retire(Slot &slot) {
    if (slot.context != nullptr)
        MemoryContextSetParent(slot.context, TopTransactionContext);
    slot = {slot.key, nullptr, nullptr, nullptr};
}

// Nobody may ever ask again for what was dropped.
void remove_stale_slots() {
    if (!std::exchange(has_stale_slots, false))
        return;
    for_each_entry<Slot>(slots, [](Slot &slot) {
        if (slot.object != nullptr && slot.dependencies->is_stale()) {
            retire(slot);
            hash_search(slots, &slot.key, HASH_REMOVE, nullptr);
        }
    });
}

void rebuild(Slot &slot, detail::BuildFunction build, void *builder) {
    retire(slot);
    remove_stale_slots();
    slot.context =
        AllocSetContextCreate(CacheMemoryContext, "advisory_ingest object", ALLOCSET_SMALL_SIZES);
    PG_TRY();
    {
        slot.object = in_context(slot.context, [&] {
            slot.dependencies = create<Dependencies>();
            return build(builder, *slot.dependencies);
        });
    }
    PG_CATCH();
    {
        retire(slot);
        hash_search(slots, &slot.key, HASH_REMOVE, nullptr);
        PG_RE_THROW();
    }
    PG_END_TRY();
}

} // namespace

void *detail::cached(const void *type, std::string_view key, BuildFunction build, void *builder) {
    if (slots == nullptr)
        create_slots();
    Key wanted{type, {}};
    key.copy(wanted.name.data(), wanted.name.size());

    bool found = false;
    auto &slot = *static_cast<Slot *>(hash_search(slots, &wanted, HASH_ENTER, &found));
    if (!found)
        slot = {wanted, nullptr, nullptr, nullptr};
    else if (slot.object == nullptr)
        elog(ERROR, "advisory_ingest was called while it was loading the same object");
    else if (slot.dependencies->lock_and_check())
        return slot.object;

    // The build holds its locks, so a change that arrives meanwhile can wait for the next call.
    rebuild(slot, build, builder);
    return slot.object;
}

} // namespace advisory_ingest
