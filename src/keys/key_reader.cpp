#include "keys/key_reader.h"

namespace advisory_ingest {

namespace {

// A row of texts, so that each part then takes the same road as a key of one column.
ColumnType row_of_texts(size_t width) {
    TupleDesc row = CreateTemplateTupleDesc(static_cast<int>(width));
    for (AttrNumber number = 1; number <= row->natts; number++)
        TupleDescInitEntry(row, number, psprintf("key_%d", number), TEXTOID, -1, 0);
    return {RECORDOID, BlessTupleDesc(row)->tdtypmod};
}

} // namespace

KeyReader::KeyReader(std::span<const ColumnType> columns)
    : parts_(allocate<Conversion>(columns.size())), lengths_(allocate<int16>(columns.size())),
      takes_rows_(columns.size() > 1 || !type_is_rowtype(columns[0].type)) {
    for (size_t i = 0; i < columns.size(); i++) {
        new (&parts_[i]) Conversion(columns[i], Conversion::Purpose::key);
        lengths_[i] = get_typlen(columns[i].type);
    }
    if (width() > 1)
        literal_to_row_ = create<Conversion>(row_of_texts(width()), Conversion::Purpose::value);
}

void KeyReader::read_row(Datum row, const Position &position, std::span<Datum> key) const {
    HeapTupleHeader header = DatumGetHeapTupleHeader(row);
    HeapTupleData tuple{};
    tuple.t_len = HeapTupleHeaderGetDatumLength(header);
    tuple.t_data = header;
    TupleDesc description =
        lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(header), HeapTupleHeaderGetTypMod(header));

    size_t fields = 0;
    for (int i = 0; i < description->natts; i++) {
        const auto *attribute = TupleDescAttr(description, i);
        if (attribute->attisdropped || ++fields > width())
            continue;
        bool is_null = false;
        const Datum value = heap_getattr(&tuple, i + 1, description, &is_null);
        if (is_null)
            ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                    errmsg("part %zu of %s must not be null", fields, position.describe()));
        key[fields - 1] = parts_[fields - 1].from(attribute->atttypid, value);
    }
    ReleaseTupleDesc(description);
    if (fields != width())
        ereport(
            ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
            errmsg("%s has %zu parts, but the key has %zu", position.describe(), fields, width()));
}

void KeyReader::read(const Argument &keys, size_t index, std::span<Datum> key) const {
    const Position position = keys.position(index);
    if (keys.nulls[index])
        position.raise_null();

    const Datum value = keys.values[index];
    if (keys.is_row && takes_rows_)
        read_row(value, position, key);
    else if (width() == 1)
        key[0] = parts_[0].from(keys.type, value);
    else
        read_row(literal_to_row_->from_literal(value_as_text(value, keys.type)), position, key);
    check_size(key, position);
}

Keys KeyReader::read_all(const Argument &keys) const {
    const Keys result = Keys::make(keys.size(), width());
    keys.for_each([&](size_t index) { read(keys, index, result[index]); });
    return result;
}

void KeyReader::check_size(Key key, const Position &position) const {
    size_t bytes = 0;
    for (size_t i = 0; i < width(); i++)
        bytes += lengths_[i] > 0 ? lengths_[i] : VARSIZE_ANY_EXHDR(DatumGetPointer(key[i]));
    if (bytes > max_key_bytes)
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("%s is too long for a key: %zu bytes, maximum %zu", position.describe(),
                       bytes, max_key_bytes),
                errhint("Use a digest of it, such as sha256(), as the key."));
}

} // namespace advisory_ingest
