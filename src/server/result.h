// Returning rows from a function.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// A field of a row; null if it is empty.
using Field = std::optional<Datum>;

inline Field text_field(const char *text) {
    return text != nullptr ? Field(CStringGetTextDatum(text)) : std::nullopt;
}

inline HeapTuple form_row(TupleDesc description, std::initializer_list<Field> fields) {
    if (std::cmp_not_equal(fields.size(), description->natts))
        elog(ERROR, "the function's declaration does not match the library");
    const std::span<Datum> values = allocate<Datum>(fields.size());
    const std::span<bool> nulls = allocate<bool>(fields.size());
    std::ranges::transform(fields, values.begin(), [](Field field) { return field.value_or(0); });
    std::ranges::transform(fields, nulls.begin(), [](Field field) { return !field; });
    return heap_form_tuple(description, values.data(), nulls.data());
}

// The result of a function with OUT parameters.
inline Datum single_row(FunctionCallInfo fcinfo, std::initializer_list<Field> fields) {
    TupleDesc description = nullptr;
    if (get_call_result_type(fcinfo, nullptr, &description) != TYPEFUNC_COMPOSITE)
        elog(ERROR, "return type must be a row type");
    return HeapTupleGetDatum(form_row(BlessTupleDesc(description), fields));
}

// The result of a function that returns a table.
class ResultRows {
public:
    explicit ResultRows(FunctionCallInfo fcinfo, bits32 flags = 0)
        : result_(reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo)) {
        InitMaterializedSRF(fcinfo, flags);
    }
    void add(std::initializer_list<Field> fields) const {
        tuplestore_puttuple(result_->setResult, form_row(result_->setDesc, fields));
    }

private:
    ReturnSetInfo *result_;
};

} // namespace advisory_ingest
