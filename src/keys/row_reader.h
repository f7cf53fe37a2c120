// Reading JSON objects into the columns of a table.
//
// A field goes to the column of its name, or else to the one whose name differs only in letter case
// and in "_", "-" and spaces. A column that has a path takes what that finds instead.
#pragma once

#include "keys/arguments.h"
#include "keys/json_value.h"

namespace advisory_ingest {

// One column's value in a row.
struct Cell {
    Datum value;
    uint16 column;
    bool is_null;
};

struct SettableColumn {
    const char *name;
    AttrNumber number;
    ColumnType type;
    Oid collation;
    Conversion *conversion;
    int16 length;
    bool by_value;

    static SettableColumn of(Relation table, AttrNumber number);
};

// A column's name, and the jsonpath that finds its value.
struct FieldPath {
    const char *column;
    const char *text;
    Datum path;
};
// Raises unless the text is a JSON object of paths.
Vector<FieldPath> parse_fields(const char *fields);
const char *spell_fields(std::span<const FieldPath> paths);

// Lasts as long as the memory context in which it was made.
class RowReader {
public:
    struct Options {
        size_t key_width = 0;     // the first columns, in which a value must have one spelling
        bool has_payload = false; // the next, which takes the whole object unless it has a field
        std::span<const FieldPath> paths = {};
        bool ignores_unknown = false;
    };
    // A cell's column is an index into these columns. The table's others match no field.
    RowReader(Relation table, std::span<const SettableColumn> columns, const Options &options);

    // Appends a cell for each column that the object has a value for.
    void read(Jsonb *object, const Position &position, Vector<Cell> &cells) const;

private:
    static constexpr int no_column = -1;
    struct Name {
        std::string_view text;
        int column;
    };
    struct Path {
        int column;
        Datum path;
    };
    class Reading;

    void add_path(int column, Datum path);

    const char *table_;
    std::span<const SettableColumn> columns_;
    Options options_;
    Vector<JsonConversion> conversions_;
    Vector<Name> exact_names_; // in the order in which jsonb keeps keys
    Vector<Name> loose_names_; // likewise
    Vector<Path> paths_;
    Vector<std::string_view> fields_on_paths_;
    Datum no_variables_ = DirectFunctionCall1(jsonb_in, CStringGetDatum("{}"));
    bool keeps_whole_object_ = false; // by a path
};

} // namespace advisory_ingest
