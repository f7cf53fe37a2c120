// An inlet's row as its reject keeps it: a JSON object by column, from which it can be made again.
//
// Numbers, booleans and jsonb's objects and arrays stand as they are. Any other value is a string
// with its text, since its JSON could lose something: an array's bounds, the spacing of a json
// value, or the difference between JSON's null and SQL's.
#pragma once

#include "stream/inputs.h"

namespace advisory_ingest {

// Needs with_exact_values.
const char *row_as_text(const InletRows &rows, size_t row);

// Spells rows as to_json() does, for their digests. Needs with_exact_values too.
class RowSpeller {
public:
    explicit RowSpeller(const InletRows &rows);
    const char *spell(size_t row) const;

private:
    const InletRows &rows_;
    std::span<Expression *> to_json_;
};

// Makes rows as if the target were their inlet.
class RowTextReader {
public:
    // The columns are those that may be set.
    RowTextReader(Relation target, std::span<const SettableColumn> columns);

    // Adds no row if it raises an error.
    void read(Jsonb *object);
    const InletRows &rows() const { return rows_; }

private:
    Cell read_field(std::string_view name, JsonbValue &value);

    std::span<const SettableColumn> columns_;
    std::span<std::optional<JsonConversion>> conversions_; // made when they are first needed
    Bitmapset *sent_ = nullptr;
    InletRows rows_;
};

} // namespace advisory_ingest
