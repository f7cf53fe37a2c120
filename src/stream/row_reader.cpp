#include "stream/row_reader.h"

namespace advisory_ingest {

namespace {

constexpr auto jsonb_order = [](std::string_view left, std::string_view right) {
    return left.size() != right.size() ? left.size() < right.size() : left < right;
};

// (jsonb_populate_record(ROW(NULL) with only this column, input)).column
Expression *make_container_reader(const TargetColumn &column) {
    const Oid type = column.conversion->base_type();
    if (!type_is_array(type) && !type_is_rowtype(type))
        return nullptr;
    RowExpr *row = makeNode(RowExpr);
    row->args = lappend(NIL, makeNullConst(column.type.type, column.type.typmod, InvalidOid));
    row->row_typeid = RECORDOID;
    row->colnames = lappend(NIL, makeString(pstrdup(column.name)));
    FieldSelect *field = makeNode(FieldSelect);
    field->arg = reinterpret_cast<Expr *>(makeFuncExpr(
        F_JSONB_POPULATE_RECORD, RECORDOID, lappend(lappend(NIL, row), Expression::input(JSONBOID)),
        InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
    field->fieldnum = 1;
    field->resulttype = column.type.type;
    field->resulttypmod = column.type.typmod;
    return create<Expression>(reinterpret_cast<Node *>(field));
}

char *spell(JsonbValue &value) {
    switch (value.type) {
    case jbvString:
        return pnstrdup(value.val.string.val, value.val.string.len);
    case jbvNumeric:
        // A number of a few bytes can have 131,072 digits. There an error frees them too.
        return in_context(CurTransactionContext, [&] {
            return DatumGetCString(
                DirectFunctionCall1(numeric_out, NumericGetDatum(value.val.numeric)));
        });
    case jbvBool:
        return pstrdup(value.val.boolean ? "true" : "false");
    default:
        return JsonbToCString(nullptr, value.val.binary.data, value.val.binary.len);
    }
}

} // namespace

RowReader::RowReader(const Target &target)
    : target_(target), fields_(allocate<Field>(target.columns().size())) {
    for (uint16 i = 0; i < fields_.size(); i++)
        fields_[i] = {target.columns()[i].name, i, make_container_reader(target.columns()[i])};
    std::ranges::sort(fields_, jsonb_order, &Field::name);
}

// The value is not null.
Datum RowReader::convert(const Field &field, JsonbValue &value, Jsonb *object,
                         const Position &position) const {
    Conversion &conversion = *target_.columns()[field.column].conversion;
    const Oid type = conversion.base_type();
    if (type == JSONBOID || type == JSONOID)
        return conversion.from(JSONBOID, JsonbPGetDatum(JsonbValueToJsonb(&value)));
    if (value.type == jbvBinary && field.from_container != nullptr)
        return conversion.from(type, field.from_container->evaluate(JsonbPGetDatum(object)).value);

    char *literal = spell(value);
    const bool has_many_spellings =
        value.type == jbvBinary || (value.type == jbvNumeric && strchr(literal, '.') != nullptr);
    if (has_many_spellings && field.column < target_.key().size() &&
        TypeCategory(type) == TYPCATEGORY_STRING)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("field \"%s\" of %s must be a string or an integer", field.name.data(),
                       position.describe()),
                errdetail(
                    "It is part of the key, and one value could have several spellings as text."));
    const Datum converted = conversion.from_literal(literal);
    pfree(literal);
    return converted;
}

NullableDatum RowReader::read(Jsonb *object, const Position &position, std::span<Datum> key,
                              Vector<Cell> &cells) const {
    if (!JB_ROOT_IS_OBJECT(object))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("%s must be a JSON object", position.describe()));
    std::array<bool, INDEX_MAX_KEYS> key_parts{};
    std::optional<NullableDatum> payload;
    const auto add = [&](uint16 column, NullableDatum value) {
        cells.push_back({value.value, column, value.isnull});
        if (column < key.size()) {
            key[column] = value.value;
            key_parts[column] = !value.isnull;
        } else if (column == key.size() && target_.payload() != nullptr) {
            payload = value;
        }
    };

    JsonbIterator *iterator = JsonbIteratorInit(&object->root);
    JsonbValue label;
    JsonbValue value;
    JsonbIteratorNext(&iterator, &label, true);
    auto field = fields_.begin();
    while (JsonbIteratorNext(&iterator, &label, true) == WJB_KEY) {
        CHECK_FOR_INTERRUPTS();
        JsonbIteratorNext(&iterator, &value, true);
        const std::string_view name(label.val.string.val, label.val.string.len);
        field = std::find_if(field, fields_.end(),
                             [&](const Field &other) { return !jsonb_order(other.name, name); });
        const bool is_null = value.type == jbvNull;
        if (field != fields_.end() && field->name == name)
            add(field->column, {is_null ? 0 : convert(*field, value, object, position), is_null});
        else if (target_.payload() == nullptr)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("field \"%.*s\" of %s names no column that the stream may set",
                           static_cast<int>(name.size()), name.data(), position.describe()));
    }

    for (size_t i = 0; i < key.size(); i++)
        if (!key_parts[i])
            ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                    errmsg("key field \"%s\" of %s must not be null or absent",
                           target_.key()[i].name, position.describe()));
    if (target_.payload() != nullptr && !payload)
        add(key.size(),
            {target_.payload()->conversion->from(JSONBOID, JsonbPGetDatum(object)), false});
    return payload.value_or(NullableDatum{0, true});
}

} // namespace advisory_ingest
