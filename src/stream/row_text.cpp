#include "stream/row_text.h"

#include "keys/keys.h"

namespace advisory_ingest {

namespace {

void append_value(StringInfo object, const Cell &cell, Oid type) {
    if (type == BOOLOID)
        return appendStringInfoString(object, DatumGetBool(cell.value) ? "true" : "false");
    const char *text = value_as_text(cell.value, type);
    const bool stands_as_it_is =
        type == JSONBOID ? text[0] == '{' || text[0] == '['
                         : TypeCategory(type) == TYPCATEGORY_NUMERIC && strcmp(text, "-0") != 0 &&
                               IsValidJsonNumber(text, static_cast<int>(strlen(text)));
    if (stands_as_it_is)
        appendStringInfoString(object, text);
    else
        escape_json(object, text);
}

// append(object, cell, type) writes each value that is not null.
template <typename Append>
const char *as_object(const InletRows &rows, size_t row, Append append) {
    StringInfo object = makeStringInfo();
    appendStringInfoChar(object, '{');
    for (const Cell &cell : rows.rows[row]) {
        const auto *column = TupleDescAttr(RelationGetDescr(rows.inlet), cell.column);
        appendStringInfoString(object, object->len > 1 ? ", " : "");
        escape_json(object, NameStr(column->attname));
        appendStringInfoString(object, cell.is_null ? ": null" : ": ");
        if (!cell.is_null)
            append(object, cell, column->atttypid);
    }
    appendStringInfoChar(object, '}');
    return object->data;
}

} // namespace

const char *row_as_text(const InletRows &rows, size_t row) {
    return as_object(rows, row, append_value);
}

RowSpeller::RowSpeller(const InletRows &rows)
    : rows_(rows), to_json_(allocate<Expression *>(RelationGetNumberOfAttributes(rows.inlet))) {
    for (int column = -1; (column = bms_next_member(rows.columns, column)) >= 0;) {
        Node *value =
            Expression::input(TupleDescAttr(RelationGetDescr(rows.inlet), column)->atttypid);
        to_json_[column] = create<Expression>(
            reinterpret_cast<Node *>(makeFuncExpr(F_TO_JSON, JSONOID, lappend(NIL, value),
                                                  InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL)));
    }
}

const char *RowSpeller::spell(size_t row) const {
    return as_object(rows_, row, [&](StringInfo object, const Cell &cell, Oid) {
        appendStringInfoString(
            object, TextDatumGetCString(to_json_[cell.column]->evaluate(cell.value).value));
    });
}

RowTextReader::RowTextReader(Relation target, std::span<const SettableColumn> columns)
    : columns_(columns),
      conversions_(allocate_zeroed<std::optional<JsonConversion>>(columns.size())),
      rows_{target, nullptr, {}, 0, "payload"} {}

Cell RowTextReader::read_field(std::string_view name, JsonbValue &value) {
    const auto column = std::ranges::find(columns_, name, &SettableColumn::name);
    if (column == columns_.end())
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("field \"%s\" names no column of table \"%s\" that the stream may set",
                       pnstrdup(name.data(), name.size()), RelationGetRelationName(rows_.inlet)));
    Cell cell{0, static_cast<uint16>(column->number - 1), value.type == jbvNull};
    const Oid type = column->conversion->base_type();
    if (value.type == jbvString && (type == JSONOID || type == JSONBOID)) {
        cell.value =
            column->conversion->from_literal(pnstrdup(value.val.string.val, value.val.string.len));
    } else if (!cell.is_null) {
        std::optional<JsonConversion> &conversion = conversions_[column - columns_.begin()];
        if (!conversion)
            conversion.emplace(column->type, *column->conversion);
        cell.value = conversion->from(value);
    }
    return cell;
}

void RowTextReader::read(Jsonb *object) {
    Vector<Cell> &cells = rows_.rows.cells;
    const size_t begin = cells.size();
    JsonbIterator *fields = JsonbIteratorInit(&object->root);
    JsonbValue name;
    JsonbValue value;
    JsonbIteratorNext(&fields, &name, true);
    while (JsonbIteratorNext(&fields, &name, true) == WJB_KEY) {
        JsonbIteratorNext(&fields, &value, true);
        cells.push_back(
            read_field({name.val.string.val, static_cast<size_t>(name.val.string.len)}, value));
        rows_.columns = sent_ = bms_add_member(sent_, cells.back().column);
    }
    rows_.rows.extents.push_back({begin, cells.size()});
}

} // namespace advisory_ingest
