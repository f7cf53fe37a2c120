#include "ledger/key_log.h"

namespace advisory_ingest {

namespace {

enum Column : AttrNumber {
    claimed_at_column = 1,
    forgotten_column,
    marks_column,
    first_key_column
};

constexpr std::array<Oid, first_key_column - 1> fixed_column_types{TIMESTAMPTZOID, BOOLOID,
                                                                   INT8ARRAYOID};

constexpr int learned_lower_bound = 0;

// The server would fill every gap that the free space map knows of. A row in the gap of an old page
// costs that whole page in WAL, and one more block to read after a crash. So only pages that are at
// least half empty are used again. False if the log has to grow.
bool choose_page(Relation log, size_t row_size) {
    constexpr Size worthwhile_space = BLCKSZ / 2;
    BlockNumber block = RelationGetTargetBlock(log);
    Size needed = MAXALIGN(row_size);
    if (block == InvalidBlockNumber) {
        needed = worthwhile_space;
        block = GetPageWithFreeSpace(log, needed);
    }
    while (block != InvalidBlockNumber) {
        const Buffer buffer = ReadBuffer(log, block);
        LockBuffer(buffer, BUFFER_LOCK_SHARE);
        Page page = BufferGetPage(buffer);
        const Size space = PageIsNew(page) ? BLCKSZ : PageGetHeapFreeSpace(page);
        UnlockReleaseBuffer(buffer);
        if (space >= needed)
            break;
        needed = worthwhile_space;
        block = RecordAndGetPageWithFreeSpace(log, block, space, needed);
    }
    RelationSetTargetBlock(log, block);
    return block != InvalidBlockNumber;
}

} // namespace

std::optional<KeyShape> try_shape_of_log(Relation log) {
    TupleDesc description = RelationGetDescr(log);
    if (log->rd_tableam != GetHeapamTableAmRoutine() || description->natts < first_key_column ||
        description->natts >= first_key_column + INDEX_MAX_KEYS)
        return std::nullopt;
    Vector<KeyColumn> columns;
    for (int i = 0; i < description->natts; i++) {
        const auto *attribute = TupleDescAttr(description, i);
        if (i + 1 < first_key_column) {
            if (attribute->atttypid != fixed_column_types[i])
                return std::nullopt;
            continue;
        }
        const Oid element = get_element_type(attribute->atttypid);
        const std::optional<KeyColumn> column =
            OidIsValid(element) ? KeyColumn::try_of(element, attribute->attcollation)
                                : std::nullopt;
        if (!column)
            return std::nullopt;
        columns.push_back(*column);
    }
    return KeyShape{columns};
}

KeyShape shape_of_log(Relation log) {
    if (const std::optional<KeyShape> shape = try_shape_of_log(log))
        return *shape;
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("table \"%s\" does not have the columns of a key log",
                   RelationGetRelationName(log)));
}

std::span<const ColumnType> key_types_of_log(Relation log) {
    Vector<ColumnType> types;
    for (int i = first_key_column - 1; i < RelationGetNumberOfAttributes(log); i++) {
        const auto *attribute = TupleDescAttr(RelationGetDescr(log), i);
        types.push_back({get_element_type(attribute->atttypid), attribute->atttypmod});
    }
    return types;
}

LogReader::LogReader(Relation log, KeyShape shape, BufferAccessStrategy ring)
    : log_(log), shape_(shape), ring_(ring), cursors_(allocate<Cursor>(shape.width())),
      key_(allocate<Datum>(shape.width())) {}

void LogReader::release() {
    if (BufferIsValid(buffer_))
        ReleaseBuffer(std::exchange(buffer_, InvalidBuffer));
    state_ = State::gone;
}

void LogReader::adopt(const HeapTupleData &row) {
    release();
    row_ = row;
    key_count_.reset();
}

// A stale entry can point past the end of a log that vacuum has shortened.
bool LogReader::pin(BlockNumber block) {
    if (BufferIsValid(buffer_) && BufferGetBlockNumber(buffer_) == block)
        return true;
    release();
    if (block >= known_blocks_)
        known_blocks_ = RelationGetNumberOfBlocks(log_);
    if (block >= known_blocks_)
        return false;
    buffer_ = ReadBufferExtended(log_, MAIN_FORKNUM, block, RBM_NORMAL, ring_);
    return true;
}

OffsetNumber LogReader::last_offset(BlockNumber block) {
    if (!pin(block))
        return InvalidOffsetNumber;
    LockBuffer(buffer_, BUFFER_LOCK_SHARE);
    const OffsetNumber last = PageGetMaxOffsetNumber(BufferGetPage(buffer_));
    LockBuffer(buffer_, BUFFER_LOCK_UNLOCK);
    return last;
}

// Claims go by the latest state and not by a snapshot, so a row whose deletion has committed is
// gone for everybody at once, and one that another is only deleting still counts.
LogReader::State LogReader::judge_row() {
    Page page = BufferGetPage(buffer_);
    const OffsetNumber offset = row_.t_self.ip_posid;
    if (offset < FirstOffsetNumber || offset > PageGetMaxOffsetNumber(page))
        return State::gone;
    ItemId slot = PageGetItemId(page, offset);
    if (!ItemIdIsNormal(slot))
        return State::gone;
    row_.t_data = reinterpret_cast<HeapTupleHeader>(PageGetItem(page, slot));
    row_.t_len = ItemIdGetLength(slot);
    row_.t_tableOid = RelationGetRelid(log_);

    TransactionId dead_after = InvalidTransactionId;
    const HTSV_Result status = HeapTupleSatisfiesVacuumHorizon(&row_, buffer_, &dead_after);
    if (status == HEAPTUPLE_DEAD || status == HEAPTUPLE_RECENTLY_DEAD)
        return State::gone;
    writer_ = HeapTupleHeaderGetXmin(row_.t_data);
    if (status == HEAPTUPLE_LIVE)
        return State::committed;
    if (status == HEAPTUPLE_DELETE_IN_PROGRESS &&
        TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetUpdateXid(row_.t_data)))
        // A (sub)transaction cannot undo its deletion of a row and keep its insert.
        return HeapTupleHeaderGetUpdateXid(row_.t_data) == writer_ ? State::gone : State::removed;
    if (TransactionIdIsCurrentTransactionId(writer_))
        return State::own;
    return status == HEAPTUPLE_INSERT_IN_PROGRESS ? State::in_doubt : State::committed;
}

LogReader::State LogReader::visit(ItemPointerData address) {
    if (state_ != State::gone && ItemPointerEquals(&address, &row_.t_self))
        return state_;
    if (!pin(ItemPointerGetBlockNumberNoCheck(&address)))
        return State::gone;
    row_.t_self = address;
    key_count_.reset();
    LockBuffer(buffer_, BUFFER_LOCK_SHARE);
    state_ = judge_row();
    LockBuffer(buffer_, BUFFER_LOCK_UNLOCK);
    return state_;
}

std::optional<Datum> LogReader::field(AttrNumber number) const {
    bool is_null = false;
    const Datum value =
        heap_getattr(const_cast<HeapTuple>(&row_), number, RelationGetDescr(log_), &is_null);
    return is_null ? std::nullopt : std::optional(value);
}

size_t LogReader::size() const {
    size_t size = row_.t_len;
    for (size_t i = 0; has_external_keys() && i < shape_.width(); i++)
        if (const auto keys = field(static_cast<AttrNumber>(first_key_column + i)))
            size += toast_raw_datum_size(*keys);
    return size;
}

TimestampTz LogReader::claimed_at() const {
    const std::optional<Datum> value = field(claimed_at_column);
    return value ? DatumGetTimestampTz(*value) : DT_NOBEGIN;
}

bool LogReader::is_tombstone() const {
    return DatumGetBool(field(forgotten_column).value_or(0));
}

bool LogReader::has_marks() const {
    return field(marks_column).has_value();
}

bool LogReader::is_learned() const {
    ArrayType *keys = array_field(first_key_column);
    return keys != nullptr && ARR_NDIM(keys) == 1 && ARR_LBOUND(keys)[0] == learned_lower_bound;
}

void LogReader::raise_malformed() const {
    ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
            errmsg("row (%u,%u) of key log \"%s\" is malformed",
                   ItemPointerGetBlockNumberNoCheck(&row_.t_self), row_.t_self.ip_posid,
                   RelationGetRelationName(log_)),
            errdetail("Its arrays must be equally long, with at most %zu elements and no nulls.",
                      max_keys_per_row));
}

ArrayType *LogReader::array_field(AttrNumber number) const {
    const std::optional<Datum> value = field(number);
    if (!value)
        return nullptr;
    ArrayType *array = DatumGetArrayTypeP(*value);
    if (ARR_NDIM(array) > 1 || array_contains_nulls(array))
        raise_malformed();
    return array;
}

void LogReader::unpack() {
    std::optional<size_t> count;
    const auto elements_of = [&](ArrayType *array) {
        const size_t length = array != nullptr && ARR_NDIM(array) > 0 ? ARR_DIMS(array)[0] : 0;
        if (length == 0 || length > max_keys_per_row || length != count.value_or(length))
            raise_malformed();
        count = length;
        return ARR_DATA_PTR(array);
    };
    key_width_ = 0;
    for (size_t i = 0; i < shape_.width(); i++) {
        ArrayType *array = array_field(static_cast<AttrNumber>(first_key_column + i));
        if (i > 0 && array != nullptr && ARR_NDIM(array) == 0)
            continue;
        if (key_width_++ != i)
            raise_malformed();
        const char *start = elements_of(array);
        cursors_[i] = {start, start, 0};
    }
    ArrayType *marks = array_field(marks_column);
    marks_ = marks != nullptr ? reinterpret_cast<const int64 *>(elements_of(marks)) : nullptr;
    key_count_ = count;
}

size_t LogReader::key_count() {
    if (!key_count_)
        unpack();
    return *key_count_;
}

size_t LogReader::key_width() {
    if (!key_count_)
        unpack();
    return key_width_;
}

Key LogReader::key(size_t position) {
    Assert(position < key_count());
    for (size_t i = 0; i < key_width_; i++) {
        const KeyColumn &column = shape_.columns[i];
        Cursor &cursor = cursors_[i];
        if (column.length > 0) {
            cursor.at =
                cursor.start + position * att_align_nominal(column.length, column.alignment);
        } else {
            if (position < cursor.position)
                cursor = {cursor.start, cursor.start, 0};
            for (; cursor.position < position; cursor.position++)
                cursor.at += att_align_nominal(VARSIZE_ANY(cursor.at), column.alignment);
        }
        key_[i] = fetch_att(cursor.at, column.by_value, column.length);
    }
    return key_.first(key_width_);
}

Keys LogReader::keys() {
    const Keys all = Keys::make(key_count(), key_width());
    for (size_t position = 0; position < all.size(); position++)
        std::ranges::copy(key(position), all[position].begin());
    return all;
}

std::optional<int64> LogReader::mark(size_t position) {
    return position < key_count() && marks_ != nullptr ? std::optional(marks_[position])
                                                       : std::nullopt;
}

// No snapshot is involved, so another's deletion is no serialization failure.
bool LogReader::delete_row(IfBusy if_busy) {
    state_ = State::gone; // so that the next visit judges it again
    TM_FailureData failure;
    return heap_delete(log_, &row_.t_self, GetCurrentCommandId(true), InvalidSnapshot,
                       if_busy == IfBusy::wait, &failure, false) == TM_Ok;
}

LogWriter::LogWriter(Relation log, KeyShape shape, Stamp stamp, bool has_marks,
                     size_t expected_keys)
    : log_(log), shape_(shape), stamp_(stamp), has_marks_(has_marks),
      capacity_(std::min(expected_keys, max_keys_per_row)),
      columns_(allocate<Datum>(capacity_ * (shape.width() + 1))) {}

size_t LogWriter::stored_size(Key key) const {
    size_t size = has_marks_ ? sizeof(int64) : 0;
    for (size_t i = 0; i < shape_.width(); i++) {
        const KeyColumn &column = shape_.columns[i];
        size += att_align_nominal(column.bytes(key[i]).size() + (column.length < 0 ? VARHDRSZ : 0),
                                  column.alignment);
    }
    return size;
}

bool LogWriter::has_room_for(Key key) const {
    constexpr size_t row_overhead = 48;
    const size_t overhead = row_overhead + (shape_.width() + 1) * ARR_OVERHEAD_NONULLS(1);
    return count_ == 0 ||
           (count_ < capacity_ && overhead + bytes_ + stored_size(key) <= TOAST_TUPLE_THRESHOLD);
}

void LogWriter::add(Key key, int64 mark) {
    if (has_marks_)
        columns_[count_] = Int64GetDatum(mark);
    for (size_t i = 0; i < shape_.width(); i++)
        columns_[(i + 1) * capacity_ + count_] = key[i];
    bytes_ += stored_size(key);
    count_++;
}

HeapTuple LogWriter::form_row() {
    const int count = static_cast<int>(std::exchange(count_, 0));
    bytes_ = 0;

    std::array<Datum, first_key_column + INDEX_MAX_KEYS> values;
    std::array<bool, values.size()> nulls{};
    values[claimed_at_column - 1] = TimestampTzGetDatum(stamp_.claimed_at);
    values[forgotten_column - 1] = BoolGetDatum(stamp_.is_tombstone);
    nulls[marks_column - 1] = !has_marks_;
    if (has_marks_)
        values[marks_column - 1] = PointerGetDatum(construct_array(
            columns_.data(), count, INT8OID, sizeof(int64), FLOAT8PASSBYVAL, TYPALIGN_DOUBLE));
    for (size_t i = 0; i < shape_.width(); i++) {
        const KeyColumn &column = shape_.columns[i];
        values[first_key_column - 1 + i] =
            PointerGetDatum(construct_array(&columns_[(i + 1) * capacity_], count, column.type,
                                            column.length, column.by_value, column.alignment));
    }
    TupleDesc description = RelationGetDescr(log_);
    for (size_t i = first_key_column - 1 + shape_.width(); std::cmp_less(i, description->natts);
         i++)
        values[i] = PointerGetDatum(
            construct_empty_array(get_element_type(TupleDescAttr(description, i)->atttypid)));

    if (stamp_.is_learned)
        ARR_LBOUND(DatumGetArrayTypeP(values[first_key_column - 1]))[0] = learned_lower_bound;
    return heap_form_tuple(description, values.data(), nulls.data());
}

ItemPointerData LogWriter::write_row() {
    HeapTuple row = form_row();
    bytes_written_ += row->t_len;
    return append_to_log(log_, row);
}

ItemPointerData append_to_log(Relation log, HeapTuple row) {
    // The option would also keep a long key's TOAST table from reusing its space.
    const bool goes_at_end = row->t_len <= TOAST_TUPLE_THRESHOLD && !choose_page(log, row->t_len);
    heap_insert(log, row, GetCurrentCommandId(true), goes_at_end ? HEAP_INSERT_SKIP_FSM : 0,
                nullptr);
    return row->t_self;
}

} // namespace advisory_ingest
