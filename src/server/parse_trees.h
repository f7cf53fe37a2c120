// Questions about a command as it was written.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

inline bool name_one_type(const TypeName *left, const TypeName *right) {
    Oid left_type = InvalidOid;
    Oid right_type = InvalidOid;
    int32 left_modifier = -1;
    int32 right_modifier = -1;
    typenameTypeIdAndMod(nullptr, left, &left_type, &left_modifier);
    typenameTypeIdAndMod(nullptr, right, &right_type, &right_modifier);
    return left_type == right_type && (left_modifier == right_modifier || left_modifier < 0);
}

// Whether ALTER COLUMN TYPE has no USING, or one that only casts the column to its new type.
inline bool only_casts(const AlterTableCmd &change) {
    const ColumnDef &column = *castNode(ColumnDef, change.def);
    Node *value = column.raw_default;
    if (value == nullptr)
        return true;
    if (IsA(value, TypeCast) && name_one_type(castNode(TypeCast, value)->typeName, column.typeName))
        value = castNode(TypeCast, value)->arg;
    if (!IsA(value, ColumnRef))
        return false;
    auto *name = static_cast<Node *>(llast(castNode(ColumnRef, value)->fields));
    return IsA(name, String) && strcmp(strVal(name), change.name) == 0;
}

} // namespace advisory_ingest
