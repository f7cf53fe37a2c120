// The caller's right to read a table that we read past the executor.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// A name is checked when it is looked up, but a caller can pass an OID.
inline void require_schema_usage(Oid table) {
    LookupExplicitNamespace(get_namespace_name(get_rel_namespace(table)), false);
}

// As for a SELECT of those columns, where 0 is the whole row. Even one of none needs some right.
inline bool may_select(Oid table, std::span<const AttrNumber> columns) {
    const Oid role = GetUserId();
    const auto may_select_of_all = [&](AclMaskHow how) {
        return pg_attribute_aclcheck_all(table, role, ACL_SELECT, how) == ACLCHECK_OK;
    };
    const auto may_select_column = [&](AttrNumber column) {
        return column == InvalidAttrNumber
                   ? may_select_of_all(ACLMASK_ALL)
                   : pg_attribute_aclcheck(table, column, role, ACL_SELECT) == ACLCHECK_OK;
    };
    return pg_class_aclcheck(table, role, ACL_SELECT) == ACLCHECK_OK ||
           (columns.empty() ? may_select_of_all(ACLMASK_ANY)
                            : std::ranges::all_of(columns, may_select_column));
}

inline void require_owner(Oid table) {
    if (!compat::owns_relation(table, GetUserId()))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(table));
}

// Into any column.
inline bool may_insert(Oid table) {
    return pg_class_aclcheck(table, GetUserId(), ACL_INSERT) == ACLCHECK_OK ||
           pg_attribute_aclcheck_all(table, GetUserId(), ACL_INSERT, ACLMASK_ANY) == ACLCHECK_OK;
}

} // namespace advisory_ingest
