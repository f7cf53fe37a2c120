#include "catalog/inheritance.h"

#include "server/catalog.h"

namespace advisory_ingest {

Vector<Oid> tables_with_columns_of(Oid relation) {
    Vector<Oid> tables;
    const auto add_with_descendants = [&](Oid root) {
        tables.append(oids(find_all_inheritors(root, NoLock, nullptr)));
    };
    if (const char kind = get_rel_relkind(relation); kind == RELKIND_COMPOSITE_TYPE) {
        const Oid type = get_rel_type_id(relation);
        for (const Oid user : dependents_of({TypeRelationId, type, 0}, RelationRelationId))
            if (class_field(user, &FormData_pg_class::reloftype) == type)
                add_with_descendants(user);
    } else if (kind != '\0') {
        add_with_descendants(relation);
    }
    return tables;
}

Vector<Oid> ancestors_of(Oid table) {
    Vector<Oid> ancestors;
    for (size_t done = 0; done <= ancestors.size(); done++)
        for (const auto &link : parents_of(done == 0 ? table : ancestors[done - 1]).all())
            if (!contains(ancestors, link.inhparent))
                ancestors.push_back(link.inhparent);
    return ancestors;
}

Vector<Oid> table_and_ancestors(Oid table) {
    Vector tables{table};
    if (get_rel_relispartition(table))
        tables.append(ancestors_of(table));
    return tables;
}

} // namespace advisory_ingest
