// A call's arguments, with one shape for the single and the batch form of each function.
#pragma once

#include "server/memory.h"
#include "server/scopes.h"

namespace advisory_ingest {

// Where a value came from, for messages.
struct Position {
    const char *argument;
    std::optional<size_t> index; // from 0; none for a single value
    bool is_inlet = false;       // whose name stands for the argument's

    const char *describe() const;
    [[noreturn]] void raise_null() const;
};

struct Argument {
    const char *name;
    Oid type; // of one value
    std::span<Datum> values;
    std::span<bool> nulls;
    bool is_batch;
    bool is_row = type_is_rowtype(type);
    std::optional<size_t> rows_before = {}; // for the rows of an inlet, in the same statement

    static Argument single(FunctionCallInfo fcinfo, int number, const char *name);
    // Takes an array, or a text that holds an array literal.
    static Argument batch(FunctionCallInfo fcinfo, int number, const char *name);
    static Argument of_array(Datum array, const char *name);

    size_t size() const { return values.size(); }
    NullableDatum operator[](size_t index) const { return {values[index], nulls[index]}; }
    Position position(size_t index) const {
        return {name, is_batch ? std::optional(rows_before.value_or(0) + index) : std::nullopt,
                rows_before.has_value()};
    }
    void require_same_size(const Argument &other) const;

    // Calls visit(index) for each value from first on. Errors name the value's position.
    template <typename Visit>
    void for_each(Visit visit, size_t first = 0) const {
        size_t index = first;
        with_error_context([&] { errcontext("reading %s", position(index).describe()); },
                           [&] {
                               for (; index < size(); index++) {
                                   CHECK_FOR_INTERRUPTS();
                                   visit(index);
                               }
                           });
    }
};

// The argument, which must not be null.
Datum required_argument(FunctionCallInfo fcinfo, int number, const char *name);
inline Oid required_oid(FunctionCallInfo fcinfo, int number, const char *name) {
    return DatumGetObjectId(required_argument(fcinfo, number, name));
}
const char *required_string(FunctionCallInfo fcinfo, int number, const char *name);

// Of a text or bytea.
inline std::string_view bytes_of(Datum value) {
    const varlena *flat = PG_DETOAST_DATUM_PACKED(value);
    return {VARDATA_ANY(flat), VARSIZE_ANY_EXHDR(flat)};
}

// False for a null.
inline bool is_true(FunctionCallInfo fcinfo, int number) {
    return !PG_ARGISNULL(number) && PG_GETARG_BOOL(number);
}

// The elements of a text[], with an empty string for a null.
Vector<const char *> strings_in(Datum array, const char *name);
Datum text_array(std::span<const char *const> strings);

// A boolean[] of the answers; nulls is empty if there are none.
Datum boolean_array(std::span<const bool> answers, std::span<const bool> nulls = {});

} // namespace advisory_ingest
