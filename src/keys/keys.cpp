#include "keys/keys.h"

#include "keys/collation.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

// B-tree deduplication asks the same question of an operator class.
bool equality_is_bytewise(const TypeCacheEntry &type, Oid collation) {
    // Their classes say yes, although trailing blanks do not count, and a day equals 24 hours. The
    // latter is mended only in clusters created by 15.5, 16.1 or later.
    if (type.btree_opintype == BPCHAROID || type.btree_opintype == INTERVALOID)
        return false;
    const Oid equal_image = get_opfamily_proc(type.btree_opf, type.btree_opintype,
                                              type.btree_opintype, BTEQUALIMAGE_PROC);
    return OidIsValid(equal_image) &&
           DatumGetBool(
               OidFunctionCall1Coll(equal_image, collation, ObjectIdGetDatum(type.btree_opintype)));
}

uint64 hash_of_version(Oid collation, uint64 seed) {
    const std::string_view version = actual_version(collation);
    return version.empty() ? seed : hash_of(version, seed);
}

struct TypePart {
    Oid type;
    Oid collation;
    AttrNumber field = 0; // its number, if it is a field of a row type
};

// A type and all that it is made of. Row types stay locked, so that they keep their fields.
// NOLINTNEXTLINE(misc-no-recursion): no type contains itself.
void collect_parts(TypePart part, Vector<TypePart> &parts) {
    check_stack_depth();
    const Oid type = getBaseType(part.type);
    parts.push_back({type, part.collation, part.field});
    if (const Oid element = get_element_type(type); OidIsValid(element)) {
        collect_parts({element, part.collation}, parts);
    } else if (type_is_multirange(type)) {
        collect_parts({get_multirange_range(type), InvalidOid}, parts);
    } else if (type_is_range(type)) {
        collect_parts({get_range_subtype(type), get_range_collation(type)}, parts);
    } else if (const Oid id = get_typ_typrelid(type); OidIsValid(id)) {
        Relation row_type = relation_open(id, AccessShareLock);
        for (const auto *field : live_columns(RelationGetDescr(row_type)))
            collect_parts({field->atttypid, field->attcollation, field->attnum}, parts);
        relation_close(row_type, NoLock);
    }
}

std::span<const TypePart> parts_of(const KeyColumn &column) {
    Vector<TypePart> parts;
    collect_parts({column.type, column.collation}, parts);
    return parts;
}

// An extension's update can add a seeded function, under no lock and unknown to old connections.
// Two writers would then disagree about a key's hash.
bool is_hashed_by_the_server(const KeyColumn &column) {
    return std::ranges::all_of(parts_of(column), [](const TypePart &part) {
        return lookup_type_cache(part.type, TYPECACHE_HASH_OPFAMILY)->hash_opf <
               FirstNormalObjectId;
    });
}

} // namespace

KeyColumn KeyColumn::of(Oid type, Oid collation) {
    if (const std::optional<KeyColumn> column = try_of(type, collation))
        return *column;
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
            errmsg("type %s cannot be used in a key", format_type_be(type)),
            errdetail("A key's type needs an equality operator and a hash function."));
}

std::optional<KeyColumn> KeyColumn::try_of(Oid type, Oid collation) {
    const TypeCacheEntry &entry = *lookup_type_cache(
        getBaseType(type), TYPECACHE_EQ_OPR | TYPECACHE_BTREE_OPFAMILY | TYPECACHE_HASH_PROC |
                               TYPECACHE_HASH_EXTENDED_PROC);
    KeyColumn column{};
    column.type = type;
    column.collation = collation;
    column.length = entry.typlen;
    column.by_value = entry.typbyval;
    column.alignment = entry.typalign;
    column.bytewise = equality_is_bytewise(entry, collation);
    if (column.bytewise)
        return column;

    if (!OidIsValid(entry.eq_opr) || !OidIsValid(entry.hash_proc))
        return std::nullopt;
    column.equal_function = look_up_function(get_opcode(entry.eq_opr));
    column.hash_takes_seed =
        OidIsValid(entry.hash_extended_proc) && is_hashed_by_the_server(column);
    column.hash_function =
        look_up_function(column.hash_takes_seed ? entry.hash_extended_proc : entry.hash_proc);
    return column;
}

// Bytes are preferred because some built-in hashes are weak: all bigints whose halves are equal
// collide, whatever the seed.
uint64 KeyColumn::hash(Datum value, uint64 seed) const {
    if (bytewise)
        return hash_of(bytes(value), seed);
    const uint64 own_hash =
        hash_takes_seed ? DatumGetUInt64(FunctionCall2Coll(hash_function, collation, value,
                                                           UInt64GetDatum(seed)))
                        : DatumGetUInt32(FunctionCall1Coll(hash_function, collation, value));
    return mix(seed, {own_hash});
}

uint64 KeyShape::hashing_version() const {
    uint64 version = PG_MAJORVERSION_NUM;
    for (const KeyColumn &column : columns) {
        version = mix(mix(version, {column.type}), {column.collation});
        if (column.bytewise)
            continue;
        version = mix(version, {column.hash_function->fn_oid});
        // citext folds case by the database's locale, whatever the column's collation.
        version = hash_of_version(DEFAULT_COLLATION_OID, version);
        for (const TypePart &part : parts_of(column)) {
            for (const uint64 fact : {part.type, part.collation, static_cast<Oid>(part.field)})
                version = mix(version, {fact});
            if (OidIsValid(part.collation))
                version = hash_of_version(part.collation, version);
        }
    }
    return version;
}

std::span<const Oid> KeyShape::collations() const {
    Vector<Oid> collations;
    for (const KeyColumn &column : columns)
        for (const TypePart &part : parts_of(column))
            if (OidIsValid(part.collation))
                collations.push_back(part.collation);
    return collations;
}

std::span<const Oid> KeyShape::row_types() const {
    Vector<Oid> relations;
    for (const KeyColumn &column : columns)
        for (const TypePart &part : parts_of(column))
            if (const Oid relation = get_typ_typrelid(part.type); OidIsValid(relation))
                relations.push_back(relation);
    return relations;
}

const char *KeyShape::describe(Key key) const {
    StringInfoData text;
    initStringInfo(&text);
    for (size_t i = 0; i < width(); i++)
        appendStringInfo(&text, "%s%s", i > 0 ? ", " : "", value_as_text(key[i], columns[i].type));
    return width() > 1 ? psprintf("(%s)", text.data) : text.data;
}

char *value_as_text(Datum value, Oid type) {
    Oid output = InvalidOid;
    bool is_varlena = false;
    getTypeOutputInfo(type, &output, &is_varlena);
    return OidOutputFunctionCall(output, value);
}

} // namespace advisory_ingest
