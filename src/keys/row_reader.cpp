#include "keys/row_reader.h"

#include "server/catalog.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

constexpr auto jsonb_order = [](std::string_view left, std::string_view right) {
    return left.size() != right.size() ? left.size() < right.size() : left < right;
};

// Calls visit(name, value) for each field, in jsonb_order.
template <typename Visit>
void for_each_field(Jsonb *object, Visit visit) {
    JsonbIterator *iterator = JsonbIteratorInit(&object->root);
    JsonbValue label;
    JsonbValue value;
    JsonbIteratorNext(&iterator, &label, true);
    while (JsonbIteratorNext(&iterator, &label, true) == WJB_KEY) {
        CHECK_FOR_INTERRUPTS();
        JsonbIteratorNext(&iterator, &value, true);
        visit(std::string_view(label.val.string.val, label.val.string.len), value);
    }
}

using NameBuffer = std::array<char, NAMEDATALEN>;

// In lower case and without separators. Empty if that is too long for a column's name.
std::string_view loose_form(std::string_view name, NameBuffer &buffer) {
    if (!std::ranges::all_of(name, [](char letter) { return !IS_HIGHBIT_SET(letter); }) &&
        name.size() < size_t{4} * NAMEDATALEN)
        name = str_tolower(name.data(), name.size(), DEFAULT_COLLATION_OID);
    size_t size = 0;
    for (const char letter : name) {
        if (letter == '_' || letter == '-' || letter == ' ')
            continue;
        if (size == buffer.size())
            return {};
        buffer[size++] =
            letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    }
    return {buffer.data(), size};
}

// The value, if the path only names fields and all of them are there. Most paths are so, and
// running one takes as long as converting the rest of a small object.
bool find_by_fields(Jsonb *object, Datum path, JsonbValue &value) {
    JsonPathItem step;
    jspInit(&step, DatumGetJsonPathP(path));
    JsonbToJsonbValue(object, &value);
    if (step.type != jpiRoot)
        return false;
    for (JsonPathItem next; jspGetNext(&step, &next); step = next) {
        if (next.type != jpiKey || value.type != jbvBinary ||
            !JsonContainerIsObject(value.val.binary.data))
            return false;
        int32 length = 0;
        const char *field = jspGetString(&next, &length);
        if (getKeyJsonValueFromContainer(value.val.binary.data, field, length, &value) == nullptr)
            return false;
    }
    return true;
}

const char *shown(std::string_view name) {
    const int size = static_cast<int>(name.size());
    return pnstrdup(name.data(), pg_mbcliplen(name.data(), size, 2 * NAMEDATALEN));
}

} // namespace

SettableColumn SettableColumn::of(Relation table, AttrNumber number) {
    const auto *attribute = TupleDescAttr(RelationGetDescr(table), number - 1);
    const ColumnType type{attribute->atttypid, attribute->atttypmod};
    return {pstrdup(NameStr(attribute->attname)),
            number,
            type,
            attribute->attcollation,
            create<Conversion>(type, Conversion::Purpose::value),
            attribute->attlen,
            attribute->attbyval};
}

Vector<FieldPath> parse_fields(const char *fields) {
    Vector<FieldPath> paths;
    if (fields == nullptr)
        return paths;
    const auto require = [](bool holds) {
        if (!holds)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("argument \"fields\" must be a JSON object with a path for each column"),
                    errhint("For example: {\"event_id\": \"$.meta.id\"}."));
    };
    Jsonb *object = DatumGetJsonbP(DirectFunctionCall1(jsonb_in, CStringGetDatum(fields)));
    require(JB_ROOT_IS_OBJECT(object));
    for_each_field(object, [&](std::string_view column, const JsonbValue &path) {
        require(path.type == jbvString);
        const char *text = pnstrdup(path.val.string.val, path.val.string.len);
        paths.push_back({pnstrdup(column.data(), column.size()), text,
                         DirectFunctionCall1(jsonpath_in, CStringGetDatum(text))});
    });
    return paths;
}

const char *spell_fields(std::span<const FieldPath> paths) {
    return psprintf("{%s}", comma_list(paths, [](const FieldPath &path) {
                        StringInfoData pair;
                        initStringInfo(&pair);
                        escape_json(&pair, path.column);
                        appendStringInfoString(&pair, ": ");
                        escape_json(&pair, path.text);
                        return pair.data;
                    }));
}

RowReader::RowReader(Relation table, std::span<const SettableColumn> columns,
                     const Options &options)
    : table_(pstrdup(RelationGetRelationName(table))), columns_(columns), options_(options) {
    const std::span<int> by_number = allocate<int>(RelationGetNumberOfAttributes(table));
    std::ranges::fill(by_number, no_column);
    for (int i = 0; std::cmp_less(i, columns.size()); i++) {
        conversions_.push_back({columns[i].type, *columns[i].conversion});
        const auto path =
            std::ranges::find(options.paths, std::string_view(columns[i].name), &FieldPath::column);
        if (path != options.paths.end())
            add_path(i, path->path);
        else
            by_number[columns[i].number - 1] = i;
    }
    for (const auto *attribute : live_columns(RelationGetDescr(table))) {
        const int column = by_number[attribute->attnum - 1];
        exact_names_.push_back({pstrdup(NameStr(attribute->attname)), column});
        if (const std::string_view loose =
                loose_form(exact_names_.back().text, *create<NameBuffer>());
            column != no_column && !loose.empty())
            loose_names_.push_back({loose, column});
    }
    std::ranges::sort(exact_names_, jsonb_order, &Name::text);
    std::ranges::sort(loose_names_, jsonb_order, &Name::text);
}

// The field with which a path starts does not count as unknown.
void RowReader::add_path(int column, Datum path) {
    paths_.push_back({column, path});
    JsonPathItem root;
    JsonPathItem first;
    jspInit(&root, DatumGetJsonPathP(path));
    if (root.type != jpiRoot)
        return;
    if (!jspGetNext(&root, &first)) {
        keeps_whole_object_ = true;
    } else if (first.type == jpiKey) {
        const std::string_view field = jspGetString(&first, nullptr);
        fields_on_paths_.push_back(field);
    }
}

// Of one object.
class RowReader::Reading {
public:
    Reading(const RowReader &reader, Jsonb *object, const Position &position, Vector<Cell> &cells)
        : reader_(reader), object_(object), position_(position), cells_(cells) {}

    void run() {
        const Name *exact = reader_.exact_names_.begin();
        for_each_field(object_, [&](std::string_view name, JsonbValue &value) {
            const Name *end = reader_.exact_names_.end();
            exact = std::find_if(exact, end,
                                 [&](const Name &other) { return !jsonb_order(other.text, name); });
            if (exact == end || exact->text != name)
                match_loosely(name, value);
            else if (exact->column != no_column)
                add(exact->column, name, value);
            else
                leave_out(name);
        });
        add_loose_matches();
        const bool has_payload_field = reader_.options_.has_payload && has(payload());
        for (const Path &path : reader_.paths_)
            follow(path);
        check_what_is_lost(has_payload_field);
        if (reader_.options_.has_payload && !has(payload()) &&
            !contains(reader_.paths_, payload(), &Path::column))
            cells_.push_back(
                {reader_.columns_[payload()].conversion->from(JSONBOID, JsonbPGetDatum(object_)),
                 static_cast<uint16>(payload()), false});
    }

private:
    struct Match {
        int column;
        std::string_view name;
        JsonbValue value;
    };

    int payload() const { return static_cast<int>(reader_.options_.key_width); }
    std::span<const Cell> row() const { return {cells_.begin() + first_cell_, cells_.end()}; }
    bool has(int column) const { return contains(row(), column, &Cell::column); }

    void leave_out(std::string_view name) {
        if (!contains(reader_.fields_on_paths_, name))
            unknown_ = name;
    }

    void add(int column, std::string_view name, JsonbValue &value) {
        const JsonConversion &conversion = reader_.conversions_[column];
        if (column < payload() && conversion.has_many_spellings(value))
            ereport(
                ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("field \"%s\" of %s must be a string or an integer", shown(name),
                       position_.describe()),
                errdetail(
                    "It is part of the key, and one value could have several spellings as text."));
        const bool is_null = value.type == jbvNull;
        cells_.push_back(
            {is_null ? 0 : conversion.from(value), static_cast<uint16>(column), is_null});
    }

    void match_loosely(std::string_view name, const JsonbValue &value) {
        NameBuffer buffer;
        const auto found = std::ranges::equal_range(reader_.loose_names_, loose_form(name, buffer),
                                                    jsonb_order, &Name::text);
        if (found.size() > 1)
            ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_COLUMN),
                    errmsg("field \"%s\" of %s could be for column \"%s\" or \"%s\"", shown(name),
                           position_.describe(), reader_.columns_[found[0].column].name,
                           reader_.columns_[found[1].column].name));
        if (found.empty())
            leave_out(name);
        else
            loose_.push_back({found[0].column, name, value});
    }

    // An exact name wins, wherever it stands.
    void add_loose_matches() {
        std::ranges::sort(loose_, {}, &Match::column);
        for (Match *match = loose_.begin(); match != loose_.end(); match++) {
            CHECK_FOR_INTERRUPTS();
            if (has(match->column))
                leave_out(match->name);
            else if (match + 1 != loose_.end() && match[1].column == match->column)
                ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_COLUMN),
                        errmsg("fields \"%s\" and \"%s\" of %s are both for column \"%s\"",
                               shown(match->name), shown(match[1].name), position_.describe(),
                               reader_.columns_[match->column].name));
            else
                add(match->column, match->name, match->value);
        }
    }

    void follow(const Path &path) {
        const char *column = reader_.columns_[path.column].name;
        if (JsonbValue value; find_by_fields(object_, path.path, value)) {
            add(path.column, column, value);
            return;
        }
        // Such a path would raise an error for a field that is absent.
        const bool is_strict = (DatumGetJsonPathP(path.path)->header & JSONPATH_LAX) == 0;
        Jsonb *matches = DatumGetJsonbP(
            DirectFunctionCall4(jsonb_path_query_array, JsonbPGetDatum(object_), path.path,
                                reader_.no_variables_, BoolGetDatum(is_strict)));
        if (JB_ROOT_COUNT(matches) > 1)
            ereport(ERROR, errcode(ERRCODE_MORE_THAN_ONE_SQL_JSON_ITEM),
                    errmsg("the path of column \"%s\" finds %u values in %s", column,
                           JB_ROOT_COUNT(matches), position_.describe()));
        if (JB_ROOT_COUNT(matches) == 1)
            add(path.column, column, *getIthJsonbValueFromContainer(&matches->root, 0));
    }

    void check_what_is_lost(bool has_payload_field) const {
        if (!unknown_ || reader_.keeps_whole_object_)
            return;
        if (has_payload_field) {
            const char *name = reader_.columns_[payload()].name;
            ereport(ERROR, errcode(ERRCODE_AMBIGUOUS_COLUMN),
                    errmsg("field \"%s\" of %s would be lost, as another is named like payload "
                           "column \"%s\"",
                           shown(*unknown_), position_.describe(), name),
                    errhint("Set fields => '{\"%s\": \"$\"}' to keep the whole object, or "
                            "'{\"%s\": \"$.%s\"}' to keep that field alone.",
                            name, name, name));
        }
        if (!reader_.options_.has_payload && !reader_.options_.ignores_unknown)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("field \"%s\" of %s names no column of table \"%s\" that it may set",
                           shown(*unknown_), position_.describe(), reader_.table_));
    }

    const RowReader &reader_;
    Jsonb *object_;
    const Position &position_;
    Vector<Cell> &cells_;
    size_t first_cell_ = cells_.size();
    Vector<Match> loose_;
    std::optional<std::string_view> unknown_; // one of the fields that go nowhere
};

void RowReader::read(Jsonb *object, const Position &position, Vector<Cell> &cells) const {
    Reading(*this, object, position, cells).run();
}

} // namespace advisory_ingest
