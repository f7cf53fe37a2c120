#include "keys/json_rows.h"

#include "keys/keys.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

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

// The json type checks only the syntax, and so takes what jsonb refuses, such as \u0000.
Argument texts_of(const char *rows, const char *name) {
    Datum texts = 0;
    with_spi([&] {
        Statement::make("SELECT ARRAY(SELECT pg_catalog.json_array_elements($1::pg_catalog.json))",
                        {TEXTOID})
            ->run({CStringGetTextDatum(rows)});
        texts = PointerGetDatum(DatumGetArrayTypePCopy(result_field(0, 0).value_or(0)));
    });
    return Argument::of_array(texts, name);
}

} // namespace

Argument split_rows(const Argument &rows, Conversion &to_jsonb, bool keep_broken) {
    if (rows.nulls[0])
        rows.position(0).raise_null();
    const Datum value = rows.values[0];
    if (type_is_array_domain(rows.type))
        return Argument::of_array(value, rows.name);

    Jsonb *parsed = nullptr;
    const auto parse = [&] {
        with_error_context([&] { errcontext("reading %s", rows.position(0).describe()); },
                           [&] { parsed = DatumGetJsonbP(to_jsonb.from(rows.type, value)); });
        return true;
    };
    if (rows.type == JSONBOID) {
        parse();
        return elements_of(parsed, rows.name);
    }

    // Some drivers send a list of objects as an SQL array literal.
    char *text = value_as_text(value, rows.type);
    const std::string_view start = text + strspn(text, " \t\r\n");
    if ((start.starts_with("{\"{") || start.starts_with("{NULL")) &&
        (start.ends_with("}\"}") || start.ends_with("NULL}")))
        return Argument::of_array(OidInputFunctionCall(F_ARRAY_IN, text, TEXTOID, -1), rows.name);

    if (!keep_broken)
        parse();
    else if (in_subtransaction(is_data_exception, parse) != nullptr)
        return texts_of(start.starts_with('[') ? text : psprintf("[%s]", text), rows.name);
    return elements_of(parsed, rows.name);
}

} // namespace advisory_ingest
