#include "keyed_rows/index_choice.h"

#include "catalog/guard_definition.h"
#include "catalog/indexes.h"
#include "server/catalog.h"
#include "server/statement.h"

namespace advisory_ingest::keyed_rows {

namespace {

bool is_integer(Relation table, AttrNumber number) {
    const Oid type = getBaseType(TupleDescAttr(RelationGetDescr(table), number - 1)->atttypid);
    return type == INT2OID || type == INT4OID || type == INT8OID;
}

bool is_serial(Relation table, AttrNumber number) {
    const auto *column = TupleDescAttr(RelationGetDescr(table), number - 1);
    if (column->attisdropped || !is_integer(table, number))
        return false;
    if (column->attidentity != '\0')
        return true;
    const Node *value = strip_implicit_coercions(build_column_default(table, number));
    return value != nullptr && IsA(value, FuncExpr) &&
           reinterpret_cast<const FuncExpr *>(value)->funcid == F_NEXTVAL;
}

std::span<const AttrNumber> key_columns(const FormData_pg_index &index) {
    return {index.indkey.values, static_cast<size_t>(index.indnkeyatts)};
}

Vector<Oid> candidates(Relation table, AttrNumber id, IdAsKey id_as_key) {
    Vector<Oid> found;
    for (const GuardDefinition &guard : guards_of(RelationGetRelid(table)))
        if (const Oid index = find_index(guard.table, guard.index); OidIsValid(index))
            found.push_back(index);
    if (!found.empty())
        return found;

    // One scan sees exactly one valid copy of an index that is being rebuilt.
    Vector<Oid> last_resort;
    indexes_of(RelationGetRelid(table)).for_each([&](auto &index, HeapTuple) {
        if (!index.indisunique || !index.indisvalid)
            return;
        if (id == InvalidAttrNumber && index.indisprimary)
            last_resort.push_back(index.indexrelid);
        else if (id == InvalidAttrNumber || !contains(key_columns(index), id))
            found.push_back(index.indexrelid);
        else if (id_as_key == IdAsKey::if_alone)
            last_resort.push_back(index.indexrelid);
    });
    // With no id, a primary key such as a uuid stands in for one unless it is the only key.
    if (found.empty())
        found = last_resort;
    std::ranges::sort(found);
    return found;
}

} // namespace

RowIdentity RowIdentity::of(Relation table) {
    RowIdentity identity;
    indexes_of(RelationGetRelid(table)).for_each([&](auto &index, HeapTuple) {
        if (index.indisprimary && index.indisvalid)
            identity.columns.append(key_columns(index));
    });

    Vector<AttrNumber> serials;
    for (AttrNumber number = 1; number <= RelationGetNumberOfAttributes(table); number++)
        if (is_serial(table, number))
            serials.push_back(number);

    if (identity.columns.size() == 1 && is_integer(table, identity.columns[0]))
        return {identity.columns[0], identity.columns};
    if (serials.size() == 1)
        return {serials[0], serials};
    return identity;
}

Oid choose_index(Relation table, const RowIdentity &identity, IdAsKey id_as_key) {
    const Vector<Oid> indexes = candidates(table, identity.id, id_as_key);
    if (indexes.empty())
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                id_as_key == IdAsKey::never
                    ? errmsg("table \"%s\" has no guard, and no unique index other than its id's",
                             RelationGetRelationName(table))
                    : errmsg("table \"%s\" has no guard and no unique index",
                             RelationGetRelationName(table)),
                errhint("Create an index on the key, and call advisory_ingest.guard_unique()."));
    if (indexes.size() > 1)
        ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_PARAMETER),
                errmsg("table \"%s\" has more than one key", RelationGetRelationName(table)),
                errhint("Name one of these indexes: %s.", comma_list(indexes, [](Oid index) {
                            return psprintf("\"%s\"", get_rel_name(index));
                        })));
    return indexes[0];
}

} // namespace advisory_ingest::keyed_rows
