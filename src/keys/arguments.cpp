#include "keys/arguments.h"

namespace advisory_ingest {

namespace {

Oid argument_type(FunctionCallInfo fcinfo, int number, const char *name) {
    const Oid type = get_fn_expr_argtype(fcinfo->flinfo, number);
    if (!OidIsValid(type))
        ereport(ERROR, errcode(ERRCODE_INDETERMINATE_DATATYPE),
                errmsg("could not determine the data type of argument \"%s\"", name));
    return type;
}

} // namespace

const char *Position::describe() const {
    if (is_inlet)
        return psprintf("row %zu of inlet \"%s\"", index.value_or(0) + 1, argument);
    return index ? psprintf("argument \"%s\" at position %zu", argument, *index + 1)
                 : psprintf("argument \"%s\"", argument);
}

void Position::raise_null() const {
    ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
            errmsg("%s must not be null", describe()));
}

Argument Argument::single(FunctionCallInfo fcinfo, int number, const char *name) {
    NullableDatum &argument = fcinfo->args[number];
    return {name,
            argument_type(fcinfo, number, name),
            {&argument.value, 1},
            {&argument.isnull, 1},
            false};
}

Argument Argument::batch(FunctionCallInfo fcinfo, int number, const char *name) {
    Datum array = required_argument(fcinfo, number, name);
    if (argument_type(fcinfo, number, name) == TEXTOID)
        with_error_context([&] { errcontext("reading argument \"%s\" as an array", name); },
                           [&] {
                               array = OidInputFunctionCall(F_ARRAY_IN, TextDatumGetCString(array),
                                                            TEXTOID, -1);
                           });
    return of_array(array, name);
}

Argument Argument::of_array(Datum array, const char *name) {
    ArrayType *flat = DatumGetArrayTypeP(array);
    if (ARR_NDIM(flat) > 1)
        ereport(ERROR, errcode(ERRCODE_ARRAY_SUBSCRIPT_ERROR),
                errmsg("argument \"%s\" must be a one-dimensional array", name),
                errhint("Send a key of several columns as a row or a record literal."));

    const Oid type = ARR_ELEMTYPE(flat);
    const TypeCacheEntry *element = lookup_type_cache(type, 0);
    Datum *values = nullptr;
    bool *nulls = nullptr;
    int count = 0;
    deconstruct_array(flat, type, element->typlen, element->typbyval, element->typalign, &values,
                      &nulls, &count);
    const auto size = static_cast<size_t>(count);
    return {name, type, {values, size}, {nulls, size}, true};
}

void Argument::require_same_size(const Argument &other) const {
    if (size() != other.size())
        ereport(ERROR, errcode(ERRCODE_ARRAY_SUBSCRIPT_ERROR),
                errmsg("arguments \"%s\" and \"%s\" differ in length: %zu and %zu", name,
                       other.name, size(), other.size()));
}

Datum required_argument(FunctionCallInfo fcinfo, int number, const char *name) {
    if (PG_ARGISNULL(number))
        Position{name, std::nullopt}.raise_null();
    return PG_GETARG_DATUM(number);
}

const char *required_string(FunctionCallInfo fcinfo, int number, const char *name) {
    return TextDatumGetCString(required_argument(fcinfo, number, name));
}

Vector<const char *> strings_in(Datum array, const char *name) {
    const Argument elements = Argument::of_array(array, name);
    Vector<const char *> strings;
    for (size_t i = 0; i < elements.size(); i++)
        strings.push_back(elements.nulls[i] ? "" : TextDatumGetCString(elements.values[i]));
    return strings;
}

Datum text_array(std::span<const char *const> strings) {
    ArrayBuildState *array = initArrayResult(TEXTOID, CurrentMemoryContext, false);
    for (const char *string : strings)
        accumArrayResult(array, CStringGetTextDatum(string), false, TEXTOID, CurrentMemoryContext);
    return makeArrayResult(array, CurrentMemoryContext);
}

Datum boolean_array(std::span<const bool> answers, std::span<const bool> nulls) {
    const Vector<Datum> values = mapped(answers, [](bool yes) { return BoolGetDatum(yes); });
    int length = static_cast<int>(values.size());
    int lower_bound = 1;
    return PointerGetDatum(construct_md_array(values.data(), const_cast<bool *>(nulls.data()), 1,
                                              &length, &lower_bound, BOOLOID, sizeof(bool), true,
                                              TYPALIGN_CHAR));
}

} // namespace advisory_ingest
