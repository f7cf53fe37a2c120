// The key log: an ordinary logged table, and the ledger's only truth.
//
//   claimed_at timestamptz, forgotten boolean, marks bigint[], key_1 T1[], key_2 T2[], ...
//
// A row holds many keys, one array per key column, and may hold a 64-bit mark for each. Rows are
// never updated. A key can be in several rows, and the one with the latest claimed_at decides.
// Keys that have only the first columns leave the other arrays empty. In a row of keys that were
// learned from a target, key_1 has the lower bound 0, which dumps, replication and casts all keep.
#pragma once

#include "hash_index/entry.h"
#include "keys/conversion.h"
#include "keys/keys.h"

namespace advisory_ingest {

// An entry has one byte for a key's position in its row.
inline constexpr size_t max_keys_per_row = 256;

// Raises unless the table has the columns of a key log.
KeyShape shape_of_log(Relation log);
std::optional<KeyShape> try_shape_of_log(Relation log);
// With their modifiers; for a log that has passed that check.
std::span<const ColumnType> key_types_of_log(Relation log);

// What to do about a row that another transaction is deleting.
enum class IfBusy { skip, wait };

// Reads rows by their address, whether or not any snapshot sees them.
class LogReader {
public:
    enum class State {
        gone, // rolled back, deleted, or never there
        in_doubt,
        own,
        committed,
        removed // by this transaction, which may yet undo that, so it keeps its entries
    };

    static bool is_settled(State state) { return state == State::committed || state == State::own; }

    // A ring keeps a long scan from flushing shared buffers.
    LogReader(Relation log, KeyShape shape, BufferAccessStrategy ring = nullptr);

    // Makes that row the current one. Its page stays pinned, so its slot cannot be reused.
    State visit(ItemPointerData address);
    void release();
    // Makes a row that the caller has at hand the current one, for its fields alone.
    void adopt(const HeapTupleData &row);

    // Calls visit_row(address, state) for each row of the block that is not gone, as the current
    // row.
    template <typename VisitRow>
    void visit_block(BlockNumber block, VisitRow visit_row) {
        const OffsetNumber last = last_offset(block);
        for (OffsetNumber offset = FirstOffsetNumber; offset <= last; offset++) {
            ItemPointerData address;
            ItemPointerSet(&address, block, offset);
            if (const State state = visit(address); state != State::gone)
                visit_row(address, state);
        }
    }

    // Of the current row, which is not gone.
    TransactionId writer() const { return writer_; }
    size_t size() const; // with its toasted keys
    bool has_external_keys() const { return HeapTupleHasExternal(&row_); }
    TimestampTz claimed_at() const;
    bool is_tombstone() const;
    bool has_marks() const;
    bool is_learned() const;
    size_t key_count();
    size_t key_width();
    Key key(size_t position); // valid until the next call
    Keys keys();              // valid while the row is the current one
    std::optional<int64> mark(size_t position);
    // Tells whether it was this call that deleted it.
    bool delete_row(IfBusy if_busy);

private:
    // Walks an array of keys; going forward is cheap.
    struct Cursor {
        const char *start;
        const char *at;
        size_t position;
    };

    bool pin(BlockNumber block);
    OffsetNumber last_offset(BlockNumber block);
    State judge_row();
    std::optional<Datum> field(AttrNumber number) const;
    ArrayType *array_field(AttrNumber number) const;
    void unpack();
    [[noreturn]] void raise_malformed() const;

    Relation log_;
    KeyShape shape_;
    BufferAccessStrategy ring_;
    BlockNumber known_blocks_ = 0; // the caller's lock keeps the log from shrinking
    Buffer buffer_ = InvalidBuffer;
    HeapTupleData row_{};
    State state_ = State::gone;
    TransactionId writer_ = InvalidTransactionId;
    std::optional<size_t> key_count_; // known once the row is unpacked
    size_t key_width_ = 0;
    const int64 *marks_ = nullptr;
    std::span<Cursor> cursors_;
    std::span<Datum> key_;
};

// Leaves the index to the caller.
ItemPointerData append_to_log(Relation log, HeapTuple row);

// Appends keys, as many to a row as fit without TOAST; a long key gets a row of its own. It does
// not go through the executor, and so leaves the index to the caller.
class LogWriter {
public:
    struct Stamp {
        TimestampTz claimed_at;
        bool is_tombstone;
        bool is_learned = false;
    };

    // The shape has the columns that the keys have. They must stay in memory until they are
    // written.
    LogWriter(Relation log, KeyShape shape, Stamp stamp, bool has_marks, size_t expected_keys);

    size_t pending() const { return count_; }
    bool has_room_for(Key key) const;
    void add(Key key, int64 mark);
    // Makes one row of the pending keys, in the order of their adding.
    HeapTuple form_row();
    // Appends it too.
    ItemPointerData write_row();
    size_t bytes_written() const { return bytes_written_; }

private:
    size_t stored_size(Key key) const;

    Relation log_;
    KeyShape shape_;
    Stamp stamp_;
    bool has_marks_;
    size_t capacity_;
    std::span<Datum> columns_; // the marks, then each key column; capacity_ of each
    size_t count_ = 0;
    size_t bytes_ = 0;
    size_t bytes_written_ = 0;
};

} // namespace advisory_ingest
