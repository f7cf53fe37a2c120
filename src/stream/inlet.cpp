#include "stream/inlet.h"

#include "keys/json_rows.h"
#include "stream/ingest.h"

namespace advisory_ingest {

namespace {

constexpr size_t max_rows = 10000;
constexpr size_t max_first_bytes = size_t{256} << 20;
constexpr size_t max_later_bytes = size_t{16} << 20;

// The target's defaults must not be drawn for duplicates. So the default of an inlet's column is a
// null, with this note that the sender gave none. The note lies beside the null, in the memory of
// the row, and goes when the executor drops that row.
struct AbsentColumn {
    dlist_node node;
    const char *name;
    MemoryContext query;
};
dlist_head absent_columns = DLIST_STATIC_INIT(absent_columns);

// Those of the query's present row, if it has a null among the columns that it names.
Bitmapset *take_absent_columns(Relation inlet, MemoryContext query, bool has_null) {
    Bitmapset *columns = nullptr;
    for (dlist_node *node = absent_columns.head.next; node != &absent_columns.head;
         node = node->next) {
        auto &note = *reinterpret_cast<AbsentColumn *>(node);
        if (note.query != query)
            continue;
        note.query = nullptr;
        if (const int number = has_null ? get_attnum(RelationGetRelid(inlet), note.name) : 0;
            number > 0)
            columns = bms_add_member(columns, number - 1);
    }
    return columns;
}

// COPY's text format takes backslashes for its own, and would turn \u00e9 into u00e9. Whoever
// writes that format doubles them, and never has a reason to write these.
void refuse_unescaped_json() {
    const ErrorContextCallback *frame = error_context_stack;
    if (frame == nullptr || frame->callback != CopyFromErrorCallback)
        return;
    const auto &copy = *static_cast<const CopyFromStateData *>(frame->arg);
    if (copy.opts.binary || copy.opts.csv_mode)
        return;
    for (const char *at = copy.line_buf.data; (at = strchr(at, '\\')) != nullptr && at[1] != '\0';
         at += 2)
        if (at[1] == 'u' || at[1] == '"' || at[1] == '/')
            ereport(ERROR, errcode(ERRCODE_BAD_COPY_FILE_FORMAT),
                    errmsg("the text format of COPY would take the backslashes out of this JSON"),
                    errhint("Copy it with (FORMAT csv, QUOTE e'\\x01', DELIMITER e'\\x02')."));
}

bool is_blank(Datum line, bool is_null) {
    if (is_null)
        return true;
    varlena *flat = PG_DETOAST_DATUM_PACKED(line);
    const bool has_nothing = trimmed_json(bytes_of(PointerGetDatum(flat))).empty();
    if (PointerGetDatum(flat) != line)
        pfree(flat);
    return has_nothing;
}

} // namespace

SQL_FUNCTION(inlet_absent) {
    auto *note = create<AbsentColumn>(
        dlist_node{}, pstrdup(NameStr(*DatumGetName(required_argument(fcinfo, 1, "name")))),
        MemoryContextGetParent(CurrentMemoryContext));
    on_reset(
        CurrentMemoryContext, [](void *node) { dlist_delete(static_cast<dlist_node *>(node)); },
        &note->node);
    dlist_push_tail(&absent_columns, &note->node);
    PG_RETURN_NULL();
}

InletWriter::InletWriter(Relation inlet, const Bitmapset *columns, MemoryContext query,
                         bool is_copy)
    : definition_(InletDefinition::of(RelationGetRelid(inlet))),
      stream_(CStringGetTextDatum(definition_.stream)), query_(query),
      memory_(create_scratch_context()), gathered_{inlet, columns, {}, 0}, is_copy_(is_copy) {
    // A row that an UPDATE moves into it would be dropped as a duplicate.
    if (inlet->rd_rel->relispartition)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("inlet \"%s\" cannot be a partition", RelationGetRelationName(inlet)));
    TupleDesc description = RelationGetDescr(inlet);
    if (definition_.is_raw &&
        (description->natts != 1 || TupleDescAttr(description, 0)->atttypid != TEXTOID))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("raw inlet \"%s\" must have one column, of type text",
                       RelationGetRelationName(inlet)));
    Stream::to_use(stream_).require_target();
}

void InletWriter::add(TupleTableSlot *row) {
    const size_t max_bytes = gathered_.rows_before == 0 ? max_first_bytes : max_later_bytes;
    if (gathered_.rows.extents.size() == max_rows ||
        MemoryContextMemAllocated(memory_, false) > max_bytes)
        flush();
    slot_getallattrs(row);
    if (definition_.is_raw && is_copy_)
        refuse_unescaped_json();
    // A view can have defaults of its own for columns that the statement does not name.
    bool has_null = false;
    for (int column = 0; column < row->tts_nvalid; column++)
        if (bms_is_member(column, gathered_.columns))
            has_null |= row->tts_isnull[column];
        else if (!row->tts_isnull[column])
            gathered_.columns = in_context(
                query_, [&] { return bms_add_member(bms_copy(gathered_.columns), column); });
    in_context(memory_, [&] {
        if (!definition_.is_raw || !is_blank(row->tts_values[0], row->tts_isnull[0]))
            add_cells(row, take_absent_columns(gathered_.inlet, query_, has_null));
    });
}

void InletWriter::add_cells(TupleTableSlot *row, const Bitmapset *absent) {
    Rows &rows = gathered_.rows;
    const size_t begin = rows.cells.size();
    const bool starts_file = is_copy_ && gathered_.rows_before + rows.extents.size() == 0;
    for (int column = -1; (column = bms_next_member(gathered_.columns, column)) >= 0;) {
        const auto *form = TupleDescAttr(row->tts_tupleDescriptor, column);
        Cell cell{row->tts_values[column], static_cast<uint16>(column), row->tts_isnull[column]};
        if (cell.is_null && bms_is_member(column, absent))
            continue;
        if (!cell.is_null && starts_file && TypeCategory(form->atttypid) == TYPCATEGORY_STRING) {
            const std::string_view text = without_byte_order_mark(
                value_as_text(cell.value, form->atttypid), GetDatabaseEncoding());
            cell.value = Conversion({form->atttypid, form->atttypmod}, Conversion::Purpose::value)
                             .from_literal(pstrdup(text.data()));
        } else if (!cell.is_null) {
            cell.value = form->attlen == -1 ? PointerGetDatum(PG_DETOAST_DATUM_COPY(cell.value))
                                            : datumCopy(cell.value, form->attbyval, form->attlen);
        }
        rows.cells.push_back(cell);
    }
    rows.extents.push_back({begin, rows.cells.size()});
}

Argument InletWriter::lines() const {
    const Vector<Datum> values = mapped(gathered_.rows.cells, &Cell::value);
    Argument lines{RelationGetRelationName(gathered_.inlet), TEXTOID, values,
                   allocate_zeroed<bool>(values.size()), true};
    lines.rows_before = gathered_.rows_before;
    return lines;
}

// Each call finds the stream anew, since its settings can change during a long statement.
void InletWriter::flush() {
    if (gathered_.rows.extents.empty())
        return;
    in_scratch(memory_, [&] {
        const Stream &stream = Stream::to_use(stream_);
        if (definition_.is_raw)
            ingest(stream, {.payloads = create<Argument>(lines())});
        else
            ingest(stream, {.inlet = &gathered_});
    });
    gathered_.rows_before += std::exchange(gathered_.rows, {}).extents.size();
}

} // namespace advisory_ingest
