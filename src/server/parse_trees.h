// Questions about a command as it was written.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// Its type and modifier.
inline std::pair<Oid, int32> resolve(const TypeName *name) {
    std::pair<Oid, int32> type;
    typenameTypeIdAndMod(nullptr, name, &type.first, &type.second);
    return type;
}

// None unless it is an ALTER TABLE or of its kin.
inline std::span<AlterTableCmd *const> actions_of(Node *command) {
    return items<AlterTableCmd>(
        IsA(command, AlterTableStmt) ? castNode(AlterTableStmt, command)->cmds : NIL);
}

inline bool has_action(Node *command, std::initializer_list<AlterTableType> types) {
    return std::ranges::any_of(actions_of(command), [&](const AlterTableCmd *action) {
        return contains(types, action->subtype);
    });
}

// Whether ALTER COLUMN TYPE has no USING, or one that only casts the column to its new type.
inline bool only_casts(const AlterTableCmd &change) {
    const ColumnDef &column = *castNode(ColumnDef, change.def);
    Node *value = column.raw_default;
    if (value == nullptr)
        return true;
    if (IsA(value, TypeCast))
        if (const auto cast = resolve(castNode(TypeCast, value)->typeName),
            type = resolve(column.typeName);
            cast == type || cast == std::pair(type.first, -1))
            value = castNode(TypeCast, value)->arg;
    if (!IsA(value, ColumnRef))
        return false;
    auto *name = static_cast<Node *>(llast(castNode(ColumnRef, value)->fields));
    return IsA(name, String) && strcmp(strVal(name), change.name) == 0;
}

} // namespace advisory_ingest
