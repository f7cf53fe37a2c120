// Turning a caller's value into the value that a column would store.
#pragma once

#include "server/expression.h"

namespace advisory_ingest {

struct ColumnType {
    Oid type;
    int32 typmod = -1;
};

inline bool is_integer(Oid type) {
    return type == INT2OID || type == INT4OID || type == INT8OID;
}

// Converts values of any type to one column type, as an assignment would, except that strings are
// read as literals. It remembers how, in the memory context in which it was made.
class Conversion {
public:
    // A key's conversion never makes two keys of one value or one key of two: the only other types
    // that become strings are integers and uuids, and no fraction is rounded to an integer.
    enum class Purpose { key, value };

    Conversion(ColumnType column, Purpose purpose);

    // The value is not null. The result is not toasted, and may be the value itself.
    Datum from(Oid type, Datum value);
    Datum from_literal(char *literal);

    Oid base_type() const { return base_.type; }

private:
    struct Route {
        enum class Kind { same, string, output, integral_number, cast };
        Oid type;
        Kind kind;
        FmgrInfo *output;
        Expression *cast;
    };

    const Route &route_from(Oid type);
    Route plan_route(Oid type) const;
    Datum finish(Datum value);

    Oid declared_type_;
    ColumnType base_;
    Purpose purpose_;
    bool is_varlena_;
    MemoryContext context_ = CurrentMemoryContext;
    FmgrInfo *input_;
    Oid input_parameter_ = InvalidOid;
    void *domain_state_ = nullptr;
    Vector<Route> routes_;
};

} // namespace advisory_ingest
