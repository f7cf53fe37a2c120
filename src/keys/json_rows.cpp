#include "keys/json_rows.h"

#include "keys/keys.h"

namespace advisory_ingest {

namespace {

constexpr std::string_view white_space = " \t\r\n";
constexpr std::string_view line_ends = "\r\n";

std::string_view trimmed(std::string_view text) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(white_space)));
    return {text.data(), text.find_last_not_of(white_space) + 1};
}

// JSON as it was sent: a bytea holds UTF-8, and anything else text in the database's encoding.
struct Source {
    std::string_view text;
    int encoding;
    bool is_bytes;

    static Source of(Datum value, Oid type) {
        const Oid base = type == TEXTOID ? type : getBaseType(type);
        const int encoding = base == BYTEAOID ? PG_UTF8 : GetDatabaseEncoding();
        const std::string_view all = base == BYTEAOID || base == TEXTOID
                                         ? bytes_of(value)
                                         : std::string_view(value_as_text(value, type));
        if (base == BYTEAOID && (all.starts_with("\xFF\xFE") || all.starts_with("\xFE\xFF")))
            ereport(ERROR, errcode(ERRCODE_CHARACTER_NOT_IN_REPERTOIRE),
                    errmsg("JSON must be in UTF-8, not in UTF-16"));
        return {trimmed(without_byte_order_mark(all, encoding)), encoding, base == BYTEAOID};
    }

    Jsonb *parse() const {
        // Bytes have not been checked, and can have a zero among them.
        char *copy = static_cast<char *>(memcpy(palloc(text.size() + 1), text.data(), text.size()));
        copy[text.size()] = '\0';
        char *converted =
            is_bytes ? pg_any_to_server(copy, static_cast<int>(text.size()), PG_UTF8) : copy;
        return DatumGetJsonbP(DirectFunctionCall1(jsonb_in, CStringGetDatum(converted)));
    }

    // Calls visit(text) for each value at that depth of brackets. False if
    // the text does not come out even. The lexer alone takes any depth, and any escaped character.
    template <typename Visit>
    bool for_each_value(int depth, Visit visit) const {
        JsonLexContext *lexer = compat::make_json_lexer(text, encoding);
        const char *start = nullptr;
        for (int open = 0; json_lex(lexer) == JSON_SUCCESS;) {
            CHECK_FOR_INTERRUPTS();
            const JsonTokenType token = lexer->token_type;
            if (token == JSON_TOKEN_END)
                return open == 0;
            if (open == depth)
                start = lexer->token_start;
            const bool closes = token == JSON_TOKEN_OBJECT_END || token == JSON_TOKEN_ARRAY_END;
            open += token == JSON_TOKEN_OBJECT_START || token == JSON_TOKEN_ARRAY_START ? 1 : 0;
            open -= closes ? 1 : 0;
            const bool opens_level = open == depth && token == JSON_TOKEN_ARRAY_START;
            if (open < 0)
                return false;
            if (open == depth && !opens_level && token != JSON_TOKEN_COMMA)
                visit(std::string_view(start != nullptr ? start : lexer->token_start,
                                       lexer->token_terminator));
        }
        return false;
    }
};

// Texts that are parsed one by one.
class Pieces {
public:
    void add(std::string_view piece) {
        values_.push_back(PointerGetDatum(
            cstring_to_text_with_len(piece.data(), static_cast<int>(piece.size()))));
    }
    size_t size() const { return values_.size(); }
    Argument as_argument(const Argument &whole) const {
        return {whole.name, getBaseType(whole.type) == BYTEAOID ? Oid{BYTEAOID} : Oid{TEXTOID},
                values_, allocate_zeroed<bool>(values_.size()), true};
    }

private:
    Vector<Datum> values_;
};

Argument elements_of(Jsonb *rows, const char *name) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that parsing has run.
    if (JB_ROOT_IS_SCALAR(rows))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"%s\" must be a JSON array of objects", name));
    // A lone object is a batch of one, but "{}" is how drivers send an empty list.
    const size_t count =
        JB_ROOT_IS_ARRAY(rows) ? JB_ROOT_COUNT(rows) : std::min<size_t>(1, JB_ROOT_COUNT(rows));
    const Argument elements{name, JSONBOID, allocate<Datum>(count), allocate_zeroed<bool>(count),
                            true};
    if (JB_ROOT_IS_OBJECT(rows)) {
        std::ranges::fill(elements.values, JsonbPGetDatum(rows));
        return elements;
    }

    JsonbIterator *iterator = JsonbIteratorInit(&rows->root);
    JsonbValue value;
    JsonbIteratorNext(&iterator, &value, true);
    for (Datum &element : elements.values) {
        CHECK_FOR_INTERRUPTS();
        JsonbIteratorNext(&iterator, &value, true);
        element = JsonbPGetDatum(JsonbValueToJsonb(&value));
    }
    return elements;
}

// Whether the line belongs to the same object as the text before it. Cutting an object that is
// spread over lines could let an inner one pass for an event.
bool continues(std::string_view before, std::string_view line) {
    if (before.ends_with('}'))
        return std::string_view(",]}").find(trimmed(line).front()) != std::string_view::npos;
    return before.ends_with('[') || !line.starts_with('{');
}

// For text that does not come out even, so that a broken object takes no other with it.
Pieces split_at_lines(std::string_view rest) {
    Pieces pieces;
    std::string_view object;
    while (!rest.empty()) {
        CHECK_FOR_INTERRUPTS();
        const std::string_view line(rest.data(),
                                    std::min(rest.size(), rest.find_first_of(line_ends)));
        rest.remove_prefix(std::min(rest.size(), line.size() + 1));
        if (trimmed(line).empty())
            continue;
        if (!object.empty() && !continues(object, line))
            pieces.add(std::exchange(object, {}));
        object = trimmed({object.empty() ? line.begin() : object.begin(), line.end()});
    }
    pieces.add(object);
    return pieces;
}

// Some drivers send a list of objects so.
bool is_sql_array(std::string_view text) {
    return (text.starts_with("{\"{") || text.starts_with("{NULL")) &&
           (text.ends_with("}\"}") || text.ends_with("NULL}"));
}

} // namespace

std::string_view without_byte_order_mark(std::string_view text, int encoding) {
    constexpr std::string_view mark = "\xEF\xBB\xBF";
    if ((encoding == PG_UTF8 || encoding == PG_SQL_ASCII) && text.starts_with(mark))
        text.remove_prefix(mark.size());
    return text;
}

std::string_view trimmed_json(std::string_view text) {
    return trimmed(without_byte_order_mark(text, GetDatabaseEncoding()));
}

Argument split_rows(const Argument &rows, bool (*is_fault_of_one)(int sqlstate)) {
    if (rows.nulls[0])
        rows.position(0).raise_null();
    if (type_is_array_domain(rows.type))
        return Argument::of_array(rows.values[0], rows.name);
    if (getBaseType(rows.type) == JSONBOID)
        return elements_of(DatumGetJsonbP(rows.values[0]), rows.name);

    const Source source = Source::of(rows.values[0], rows.type);
    if (source.text.empty())
        return Pieces().as_argument(rows);
    if (rows.type != BYTEAOID && is_sql_array(source.text))
        return Argument::of_array(
            OidInputFunctionCall(F_ARRAY_IN, pnstrdup(source.text.data(), source.text.size()),
                                 TEXTOID, -1),
            rows.name);
    Pieces pieces;
    const auto add = [&](std::string_view value) { pieces.add(value); };
    const bool is_array = source.text.starts_with('[');
    if (!is_array && source.text.find_first_of(line_ends) != std::string_view::npos) {
        if (!source.for_each_value(0, add))
            return split_at_lines(source.text).as_argument(rows);
        if (pieces.size() > 1)
            return pieces.as_argument(rows);
    }

    Jsonb *parsed = nullptr;
    const auto parse = [&] {
        with_error_context([&] { errcontext("reading %s", rows.position(0).describe()); },
                           [&] { parsed = source.parse(); });
        return true;
    };
    ErrorData *error = nullptr;
    if (is_fault_of_one == nullptr)
        parse();
    else
        error = in_subtransaction(is_fault_of_one, parse);
    if (error == nullptr)
        return elements_of(parsed, rows.name);

    pieces = {};
    size_t values = 0;
    if (!is_array)
        add(source.text);
    else if (source.for_each_value(0, [&](std::string_view) { values++; }) && values == 1)
        source.for_each_value(1, add);
    else
        ReThrowError(error);
    return pieces.as_argument(rows);
}

Jsonb *object_at(const Argument &objects, size_t index) {
    if (objects.nulls[index])
        objects.position(index).raise_null();
    const Datum value = objects.values[index];
    Jsonb *object =
        objects.type == JSONBOID ? DatumGetJsonbP(value) : Source::of(value, objects.type).parse();
    if (!JB_ROOT_IS_OBJECT(object))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("%s must be a JSON object", objects.position(index).describe()));
    return object;
}

} // namespace advisory_ingest
