// Turning a JSON value into the value of a column.
#pragma once

#include "keys/conversion.h"

namespace advisory_ingest {

// As jsonb_populate_record does it, except that a number is a time since 1970 where a date or time
// is wanted, and that 5.0 is an integer. Lasts as long as the memory context in which it was made.
class JsonConversion {
public:
    JsonConversion(ColumnType column, Conversion &conversion);

    // The value is not null.
    Datum from(JsonbValue &value) const;
    // Whether an equal value could become another string, as 1.0 and 1.00 do.
    bool has_many_spellings(JsonbValue &value) const;

private:
    Conversion *conversion_;
    bool is_string_;
    bool holds_times_;
    Expression *from_container_; // for arrays and composite types
};

} // namespace advisory_ingest
