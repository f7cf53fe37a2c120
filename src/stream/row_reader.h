// Reading JSON objects into the columns of a stream's target.
#pragma once

#include "engine/key_reader.h"
#include "stream/target_table.h"

namespace advisory_ingest {

class RowReader {
public:
    explicit RowReader(const Target &target);

    // Fills a cell for each of the target's columns. Fields are converted as jsonb_populate_record
    // does it.
    void read(Jsonb *object, const Position &position, std::span<Cell> row) const;

private:
    struct Field {
        std::string_view name;
        size_t column;
        Expression *from_container; // for arrays and composite types
    };

    Cell convert(const Field &field, JsonbValue &value, Jsonb *object,
                 const Position &position) const;

    const Target &target_;
    std::span<Field> fields_; // in the order in which jsonb keeps keys
};

} // namespace advisory_ingest
