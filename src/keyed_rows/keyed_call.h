// What get-or-create and upserts share: going through a call's rows in the order of their keys, to
// find the row with each key or insert it.
//
// A hit reads under the caller's snapshot and takes no lock. A miss follows the claim protocol, and
// keeps the key's lock over the insert. So of many callers only one inserts, and the rest draw no
// sequence value. What keeps out other writers is the guard or the unique index, not this lock.
//
// The new rows of a call share one INSERT, which is fed a row at a time: when it returns one, that
// key is unlocked, and the keys that follow are looked up until the next absent one is locked. So
// a call holds one key's lock at most, and waits only while it has written none but lower keys. A
// row that is not stored returns nothing and so ends the statement; the next one starts with it.
#pragma once

#include "keyed_rows/keyed_rows.h"
#include "server/result.h"

namespace advisory_ingest::keyed_rows {

enum class Outcome { inserted, updated, kept };

// Indexes into a call's rows.
using RowNumbers = std::span<const size_t>;

// One call's hold on its table, and its answers. Allocates in the context in which it was made.
class KeyedCall {
public:
    KeyedCall(const KeyedRows &rows, Returning returning);

    Relation relation() const { return relation_; }
    const WantedRow &wanted(size_t number) const { return wanted_[number]; }

    // From now on, locks the index and the partitions of found rows as an UPDATE would.
    void prepare_to_update();

    // Both return all rows by key, and those with equal keys in input order. Calls that all take
    // their keys in this order cannot deadlock.
    RowNumbers read_key(const Argument &key);
    RowNumbers read_objects(const Argument &rows,
                            FunctionRef<void(const WantedRow &, const Position &)> check);

    // Is given the rows that are left, and the row that the caller sees for the key of the first.
    // Returns how many it has dealt with; after 0, the key is looked up again.
    using OnFound = FunctionRef<size_t(RowNumbers, const KeyedRows::Found &)>;
    // If all rows have one key, last_seen can tell where its row probably is.
    void find_or_insert(RowNumbers numbers, OnFound on_found,
                        std::optional<Place> last_seen = std::nullopt);

    void answer(size_t number, Outcome outcome, NullableDatum result);
    void keep(size_t number, const KeyedRows::Found &found);
    size_t answered() const { return answered_; }

    struct Answer {
        Outcome outcome;
        NullableDatum result;
    };
    // Ends the call. The answers are in input order.
    std::span<const Answer> finish();
    // Likewise, and adds (labels[outcome], row) for each.
    void finish_into(const ResultRows &results, const std::array<Datum, 3> &labels);

private:
    class Walk;

    RowNumbers take(std::span<const WantedRow> wanted);
    bool is_shown(const KeyedRows::Found &found);

    const KeyedRows *rows_;
    Returning returning_;
    Relation relation_;
    Oid locked_index_ = InvalidOid;
    LOCKMODE partition_lock_ = AccessShareLock;
    RowExpression *policy_ = nullptr;
    RowExpression *whole_row_ = nullptr; // with its virtual columns
    MemoryContext context_ = CurrentMemoryContext;
    MemoryContext key_scratch_ = create_scratch_context();
    MemoryContext statement_scratch_ = create_scratch_context();

    std::span<const WantedRow> wanted_;
    std::span<Answer> answers_;
    size_t answered_ = 0;
};

// A write that yields no row has lost a race, or met a row that a trigger has changed, and the next
// look tells what to do. If that keeps happening, a trigger is undoing the write.
constexpr int max_fruitless_writes = 10;

} // namespace advisory_ingest::keyed_rows
