// Reading JSON objects into the columns of a stream's target.
#pragma once

#include "keys/key_reader.h"
#include "stream/target_table.h"

namespace advisory_ingest {

class RowReader {
public:
    explicit RowReader(const Target &target);

    // Appends a cell for each field that names a column, and for the payload. Fields are converted
    // as jsonb_populate_record does it. Fills the key, and returns the payload if there is one.
    NullableDatum read(Jsonb *object, const Position &position, std::span<Datum> key,
                       Vector<Cell> &cells) const;

private:
    struct Field {
        std::string_view name;
        uint16 column;
        Expression *from_container; // for arrays and composite types
    };

    Datum convert(const Field &field, JsonbValue &value, Jsonb *object,
                  const Position &position) const;

    const Target &target_;
    std::span<Field> fields_; // in the order in which jsonb keeps keys
};

} // namespace advisory_ingest
