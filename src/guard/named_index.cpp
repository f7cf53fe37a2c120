#include "guard/named_index.h"

#include "guard/definition.h"

namespace advisory_ingest::guard {

bool is_index(Oid relation) {
    const char kind = get_rel_relkind(relation);
    return kind == RELKIND_INDEX || kind == RELKIND_PARTITIONED_INDEX;
}

bool is_complete(Oid index) {
    return OidIsValid(index) && get_index_isvalid(index);
}

NamedIndex NamedIndex::of(Oid index) {
    const char *name = get_rel_name(index);
    if (name == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index with OID %u does not exist", index));
    if (const size_t suffix = std::string_view(name).rfind("_ccold");
        suffix != std::string_view::npos)
        if (const char *former = pnstrdup(name, suffix);
            OidIsValid(find_index(IndexGetRelation(index, true), former)))
            return {index, former};
    return {index, name};
}

// The relation cache has both facts as of one moment.
bool NamedIndex::was_complete() const {
    if (!OidIsValid(oid))
        return false;
    Relation index = index_open(oid, AccessShareLock);
    const bool complete =
        index->rd_index->indisvalid ||
        (index->rd_index->indisready && strcmp(RelationGetRelationName(index), name) != 0);
    index_close(index, NoLock);
    return complete;
}

} // namespace advisory_ingest::guard
