// The caller's right to read a table that we read past the executor.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// A name is checked when it is looked up, but a caller can pass an OID.
inline void require_schema_usage(Oid table) {
    LookupExplicitNamespace(get_namespace_name(get_rel_namespace(table)), false);
}

// As for a statement on those columns, where 0 is the whole row. Even one of none needs some right.
inline bool has_right_on(Oid table, AclMode right, std::span<const AttrNumber> columns) {
    const Oid role = GetUserId();
    const auto has_it_on_all = [&](AclMaskHow how) {
        return pg_attribute_aclcheck_all(table, role, right, how) == ACLCHECK_OK;
    };
    const auto has_it_on = [&](AttrNumber column) {
        return column == InvalidAttrNumber
                   ? has_it_on_all(ACLMASK_ALL)
                   : pg_attribute_aclcheck(table, column, role, right) == ACLCHECK_OK;
    };
    return pg_class_aclcheck(table, role, right) == ACLCHECK_OK ||
           (columns.empty() ? has_it_on_all(ACLMASK_ANY) : std::ranges::all_of(columns, has_it_on));
}

inline bool may_select(Oid table, std::span<const AttrNumber> columns) {
    return has_right_on(table, ACL_SELECT, columns);
}

inline void require_owner(Oid table) {
    if (!compat::owns_relation(table, GetUserId()))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(table));
}

inline bool may_insert(Oid table, std::span<const AttrNumber> columns = {}) {
    return has_right_on(table, ACL_INSERT, columns);
}

} // namespace advisory_ingest
