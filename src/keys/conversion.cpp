#include "keys/conversion.h"

#include "server/catalog.h"

namespace advisory_ingest {

namespace {

bool is_string(Oid type) {
    return type == UNKNOWNOID || TypeCategory(type) == TYPCATEGORY_STRING;
}

// Null if there is no assignment cast.
Node *assignment_cast(Oid from, ColumnType to) {
    return coerce_to_target_type(nullptr, Expression::input(from), from, to.type, to.typmod,
                                 COERCION_ASSIGNMENT, COERCE_IMPLICIT_CAST, -1);
}

} // namespace

Conversion::Conversion(ColumnType column, Purpose purpose)
    : declared_type_(column.type), base_(column), purpose_(purpose),
      is_varlena_(get_typlen(column.type) == -1) {
    base_.type = getBaseTypeAndTypmod(column.type, &base_.typmod);
    Oid input = InvalidOid;
    getTypeInputInfo(base_.type, &input, &input_parameter_);
    input_ = look_up_function(input);
}

Conversion::Route Conversion::plan_route(Oid type) const {
    using Kind = Route::Kind;
    const Oid source = getBaseType(type);
    const auto through_output = [&] {
        Oid output = InvalidOid;
        bool is_varlena = false;
        getTypeOutputInfo(source, &output, &is_varlena);
        return Route{type, Kind::output, look_up_function(output), nullptr};
    };

    const bool is_text = contains(std::array<Oid, 2>{TEXTOID, VARCHAROID}, source);
    if (base_.typmod < 0 &&
        (source == base_.type ||
         (is_text && contains(std::array<Oid, 2>{TEXTOID, VARCHAROID}, base_.type))))
        return {type, Kind::same, nullptr, nullptr};
    if (is_text)
        return {type, Kind::string, nullptr, nullptr};
    // The padding of a character(n) is no part of its value, and only its cast knows that.
    if (source == RECORDOID ||
        (is_string(source) && !(source == BPCHAROID && is_string(base_.type))))
        return through_output();

    if (purpose_ == Purpose::key && is_string(base_.type) && !is_string(source)) {
        if (!is_integer(source) && source != UUIDOID)
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                    errmsg("a value of type %s cannot be a key of type %s", format_type_be(type),
                           format_type_be(declared_type_)),
                    errdetail("One value could have several spellings as text."),
                    errhint("Convert it to text yourself, or choose a key type that suits it."));
        return through_output();
    }
    if (purpose_ == Purpose::key && is_integer(base_.type)) {
        if (source == NUMERICOID)
            return {type, Kind::integral_number, nullptr, nullptr};
        if (contains(std::array<Oid, 2>{FLOAT4OID, FLOAT8OID}, source))
            return {type, Kind::integral_number, nullptr,
                    create<Expression>(assignment_cast(source, {FLOAT8OID}))};
    }

    Node *cast = assignment_cast(source, base_);
    if (cast == nullptr)
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("a value of type %s cannot be converted to type %s", format_type_be(type),
                       format_type_be(declared_type_)));
    return {type, Kind::cast, nullptr, create<Expression>(cast)};
}

const Conversion::Route &Conversion::route_from(Oid type) {
    for (const Route &route : routes_)
        if (route.type == type)
            return route;
    in_context(context_, [&] { routes_.push_back(plan_route(type)); });
    return routes_.back();
}

Datum Conversion::from(Oid type, Datum value) {
    const Route route = route_from(type);
    switch (route.kind) {
    case Route::Kind::same:
        return finish(value);
    case Route::Kind::string:
        return from_literal(TextDatumGetCString(value));
    case Route::Kind::output:
        return from_literal(OutputFunctionCall(route.output, value));
    case Route::Kind::integral_number: {
        // As text, a fraction fails in the integer's input function instead of being rounded.
        char *digits = route.cast != nullptr
                           ? psprintf("%.17g", DatumGetFloat8(route.cast->evaluate(value).value))
                           : DatumGetCString(DirectFunctionCall1(
                                 numeric_out, DirectFunctionCall1(numeric_trim_scale, value)));
        return from_literal(digits);
    }
    case Route::Kind::cast:
        break;
    }
    const NullableDatum result = route.cast->evaluate(value);
    if (result.isnull)
        ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                errmsg("the cast from %s to %s returned null", format_type_be(type),
                       format_type_be(declared_type_)));
    return finish(result.value);
}

Datum Conversion::from_literal(char *literal) {
    return finish(InputFunctionCall(input_, literal, input_parameter_, base_.typmod));
}

Datum Conversion::finish(Datum value) {
    if (is_varlena_)
        value = PointerGetDatum(PG_DETOAST_DATUM_PACKED(value));
    if (declared_type_ != base_.type)
        domain_check(value, false, declared_type_, &domain_state_, context_);
    return value;
}

} // namespace advisory_ingest
