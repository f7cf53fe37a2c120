#include "keys/json_value.h"

namespace advisory_ingest {

namespace {

constexpr const char *only_field = "value";

// (jsonb_populate_record(ROW(NULL::column) with only_field, input)).only_field
Expression *make_container_reader(ColumnType column) {
    RowExpr *row = makeNode(RowExpr);
    row->args = lappend(NIL, makeNullConst(column.type, column.typmod, InvalidOid));
    row->row_typeid = RECORDOID;
    row->colnames = lappend(NIL, makeString(pstrdup(only_field)));
    FieldSelect *field = makeNode(FieldSelect);
    field->arg = reinterpret_cast<Expr *>(makeFuncExpr(
        F_JSONB_POPULATE_RECORD, RECORDOID, lappend(lappend(NIL, row), Expression::input(JSONBOID)),
        InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
    field->fieldnum = 1;
    field->resulttype = column.type;
    field->resulttypmod = column.typmod;
    return create<Expression>(reinterpret_cast<Node *>(field));
}

JsonbValue json_string(const char *text) {
    JsonbValue value{};
    value.type = jbvString;
    value.val.string = {static_cast<int>(strlen(text)), const_cast<char *>(text)};
    return value;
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

bool is_time(Oid type) {
    return type == TIMESTAMPTZOID || type == TIMESTAMPOID || type == DATEOID || type == TIMEOID ||
           type == TIMETZOID;
}

// The server would read 1648320107 as a date in the year 164832. So a number is spelled out as a
// time in UTC, which each of the types can read. Anything else stays as it is.
char *time_spelled_out(char *literal) {
    constexpr const char *digits = "0123456789";
    constexpr size_t second_digits = 10;
    constexpr const char *blanks = " \t\r\n\f\v";
    const char *sign = literal + strspn(literal, blanks);
    const char *whole = sign + strspn(sign, "+-");
    const size_t count = strspn(whole, digits);
    const char *fraction = whole + count + (whole[count] == '.' ? 1 : 0);
    const char *end = fraction + strspn(fraction, digits);
    const bool is_number = count > 0 && end[strspn(end, blanks)] == '\0';
    if (is_number ? count == 8 && sign == whole && end == whole + count : count <= 8)
        return literal;
    if (!is_number || sign != whole || count < second_digits || count > 19 || count % 3 != 1)
        ereport(ERROR, errcode(ERRCODE_INVALID_DATETIME_FORMAT),
                errmsg("cannot tell which time the number %.40s stands for", sign),
                errhint("A time since 1970 has 10, 13, 16 or 19 digits before any point, and a "
                        "date has 8. Send any other as an ISO 8601 string."));

    const pg_time_t seconds = pg_strtoint64(pnstrdup(whole, second_digits));
    const pg_tm &utc = *pg_gmtime(&seconds);
    return psprintf("%04d-%02d-%02d %02d:%02d:%02d.%.*s%.*s0+00", utc.tm_year + 1900,
                    utc.tm_mon + 1, utc.tm_mday, utc.tm_hour, utc.tm_min, utc.tm_sec,
                    static_cast<int>(count - second_digits), whole + second_digits,
                    static_cast<int>(std::min<ptrdiff_t>(end - fraction, 9)), fraction);
}

// The type of each element or field, by the field's name.
Oid type_within(Oid container, const char *field) {
    if (const Oid element = get_element_type(container); OidIsValid(element) || field == nullptr)
        return element;
    const Oid relation = get_typ_typrelid(container);
    return strlen(field) < NAMEDATALEN ? get_atttype(relation, get_attnum(relation, field))
                                       : InvalidOid;
}

// Adds the value to the state, with all times within it spelled out.
// NOLINTNEXTLINE(misc-no-recursion): checks the stack.
void push_with_times(JsonbParseState *&state, JsonbIteratorToken role, JsonbValue value, Oid type) {
    check_stack_depth();
    type = OidIsValid(type) ? getBaseType(type) : type;
    if (is_time(type) && (value.type == jbvNumeric || value.type == jbvString)) {
        char *literal = spell(value);
        value = json_string(pstrdup(time_spelled_out(literal)));
        pfree(literal);
    }
    if (value.type != jbvBinary || !OidIsValid(type)) {
        pushJsonbValue(&state, role, &value);
        return;
    }
    JsonbIterator *items = JsonbIteratorInit(value.val.binary.data);
    const char *field = nullptr;
    while (const JsonbIteratorToken token = JsonbIteratorNext(&items, &value, true)) {
        CHECK_FOR_INTERRUPTS();
        if (token == WJB_KEY)
            field = spell(value);
        // An array within an array is one more dimension of it.
        const bool is_dimension = token == WJB_ELEM && value.type == jbvBinary &&
                                  JsonContainerIsArray(value.val.binary.data);
        if (token == WJB_ELEM || token == WJB_VALUE)
            push_with_times(state, token, value, is_dimension ? type : type_within(type, field));
        else
            pushJsonbValue(&state, token, token == WJB_KEY ? &value : nullptr);
    }
}

} // namespace

JsonConversion::JsonConversion(ColumnType column, Conversion &conversion)
    : conversion_(&conversion),
      is_string_(TypeCategory(conversion.base_type()) == TYPCATEGORY_STRING) {
    const Oid element = get_element_type(conversion.base_type());
    const Oid inner = OidIsValid(element) ? getBaseType(element) : conversion.base_type();
    holds_times_ = is_time(inner) || type_is_rowtype(inner);
    from_container_ =
        OidIsValid(element) || type_is_rowtype(inner) ? make_container_reader(column) : nullptr;
}

bool JsonConversion::has_many_spellings(JsonbValue &value) const {
    return is_string_ &&
           (value.type == jbvBinary ||
            (value.type == jbvNumeric &&
             DatumGetInt32(DirectFunctionCall1(numeric_scale, NumericGetDatum(value.val.numeric))) >
                 0));
}

Datum JsonConversion::from(JsonbValue &value) const {
    const Oid type = conversion_->base_type();
    if (type == JSONBOID || type == JSONOID)
        return conversion_->from(JSONBOID, JsonbPGetDatum(JsonbValueToJsonb(&value)));
    if (value.type == jbvBinary && from_container_ != nullptr) {
        JsonbParseState *state = nullptr;
        JsonbValue name = json_string(only_field);
        pushJsonbValue(&state, WJB_BEGIN_OBJECT, nullptr);
        pushJsonbValue(&state, WJB_KEY, &name);
        push_with_times(state, WJB_VALUE, value, holds_times_ ? type : InvalidOid);
        const Jsonb *object = JsonbValueToJsonb(pushJsonbValue(&state, WJB_END_OBJECT, nullptr));
        return conversion_->from(type, from_container_->evaluate(JsonbPGetDatum(object)).value);
    }

    char *literal = spell(value);
    if (value.type == jbvNumeric && is_integer(type))
        if (char *point = strchr(literal, '.');
            point != nullptr && point[1 + strspn(point + 1, "0")] == '\0')
            *point = '\0';
    const Datum converted =
        conversion_->from_literal(is_time(type) ? time_spelled_out(literal) : literal);
    pfree(literal);
    return converted;
}

} // namespace advisory_ingest
