#include "catalog/indexes.h"

#include "keys/index_key.h"
#include "server/catalog.h"
#include "server/neighbours.h"

namespace advisory_ingest {

namespace {

const FormData_pg_index &fields(HeapTuple row) {
    return fields_of<FormData_pg_index>(row);
}

bool have_same_key(HeapTuple left, HeapTuple right) {
    const auto same_in = [&](AttrNumber column) {
        return datum_image_eq(varying_field(INDEXRELID, left, column).value_or(0),
                              varying_field(INDEXRELID, right, column).value_or(0), false, -1);
    };
    const auto same_tree_in = [&](AttrNumber column) {
        return equal(stored_tree(left, column), stored_tree(right, column));
    };
    return fields(left).indisunique == fields(right).indisunique &&
           fields(left).indnkeyatts == fields(right).indnkeyatts && same_in(Anum_pg_index_indkey) &&
           same_in(Anum_pg_index_indclass) && same_in(Anum_pg_index_indcollation) &&
           same_tree_in(Anum_pg_index_indexprs) && same_tree_in(Anum_pg_index_indpred);
}

} // namespace

Oid table_of_index(Oid index) {
    if (const Oid table = IndexGetRelation(index, true); OidIsValid(table))
        return table;
    if (const char *name = get_rel_name(index))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not an index", name),
                errhint("Create an index on the key, and name that."));
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("index with OID %u does not exist", index));
}

Oid find_index(Oid table, const char *name) {
    const Oid found = get_relname_relid(name, get_rel_namespace(table));
    return OidIsValid(found) && IndexGetRelation(found, true) == table ? found : InvalidOid;
}

// One scan sees exactly one valid copy.
Oid valid_copy_of(Oid table, Oid index, Snapshot catalogs) {
    HeapTuple original = nullptr;
    Vector<HeapTuple> valid;
    indexes_of(table, catalogs).for_each([&](const FormData_pg_index &found, HeapTuple row) {
        if (found.indexrelid == index)
            original = heap_copytuple(row);
        else if (found.indisvalid)
            valid.push_back(heap_copytuple(row));
    });
    if (original != nullptr && fields(original).indisvalid)
        return index;

    Oid newest = InvalidOid;
    if (original != nullptr && get_rel_relkind(index) == RELKIND_INDEX)
        for (HeapTuple row : valid)
            if (have_same_key(original, row))
                newest = std::max(newest, fields(row).indexrelid);
    return newest;
}

bool has_inheritance_children(Oid table) {
    return get_rel_relkind(table) == RELKIND_RELATION &&
           (find_inheritance_children(table, NoLock) != NIL || is_hypertable(table));
}

} // namespace advisory_ingest
