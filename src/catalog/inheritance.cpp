#include "catalog/inheritance.h"

#include "server/catalog.h"
#include "server/list.h"

namespace advisory_ingest {

Vector<Oid> tables_with_columns_of(Oid relation) {
    Vector<Oid> tables;
    const auto add_with_descendants = [&](Oid root) {
        for (const ListCell &cell : cells(find_all_inheritors(root, NoLock, nullptr)))
            tables.push_back(cell.oid_value);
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
        CatalogRows{InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid,
                    done == 0 ? table : ancestors[done - 1]}
            .for_each([&](HeapTuple row, TupleDesc) {
                const Oid parent = reinterpret_cast<Form_pg_inherits>(GETSTRUCT(row))->inhparent;
                if (std::ranges::count(ancestors, parent) == 0)
                    ancestors.push_back(parent);
            });
    return ancestors;
}

} // namespace advisory_ingest
