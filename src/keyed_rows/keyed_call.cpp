#include "keyed_rows/keyed_call.h"

#include "keys/json_rows.h"
#include "server/rights.h"

namespace advisory_ingest::keyed_rows {

// Enough to read and answer for a row of a few dozen columns.
constexpr size_t bytes_per_row = 2048;

class KeyedCall::Walk {
public:
    Walk(KeyedCall &call, RowNumbers numbers, OnFound on_found, std::optional<Place> last_seen)
        : call_(call), rows_(*call.rows_), table_(rows_.table()), pending_(numbers),
          on_found_(on_found), last_seen_(last_seen) {}

    void run() {
        while (!pending_.empty())
            if (find_or_claim())
                in_scratch(call_.statement_scratch_, [&] { insert_from_claimed(); });
    }

private:
    enum class Sight { shown, hidden, absent };
    static constexpr int shortest_run = 3;

    const WantedRow &current() const { return call_.wanted(pending_.front()); }

    void advance(size_t count) {
        pending_ = pending_.subspan(count);
        if (count > 0)
            fruitless_inserts_ = 0;
    }

    // Sees what a new statement would see, earlier calls included, and hands on the row it finds.
    Sight look_up(IndexKey key) {
        CommandCounterIncrement();
        PushActiveSnapshot(GetTransactionSnapshot());
        Vector<KeyedRows::Found> rows;
        if (last_seen_)
            rows = rows_.find_at(*last_seen_, key);
        if (rows.empty())
            rows = rows_.find(key, call_.locked_index_, call_.partition_lock_);
        const KeyedRows::Found *shown =
            std::ranges::find_if(rows, [&](const auto &found) { return call_.is_shown(found); });
        if (shown != rows.end())
            advance(on_found_(pending_, *shown));
        PopActiveSnapshot();
        return shown != rows.end() ? Sight::shown : rows.empty() ? Sight::absent : Sight::hidden;
    }

    // Hands on the current key's row if there is one. If not, claims the key and returns true.
    bool find_or_claim() {
        in_scratch(call_.key_scratch_, [&] {
            CHECK_FOR_INTERRUPTS();
            const IndexKey key = current().key;
            if (rows_.new_keys_in_a_row == shortest_run && !last_seen_)
                claim_if_plainly_new(key);
            while (!claim_) {
                const Sight sight = look_up(key);
                rows_.new_keys_in_a_row = sight == Sight::absent
                                              ? std::min(rows_.new_keys_in_a_row + 1, shortest_run)
                                              : 0;
                if (sight == Sight::shown)
                    return;
                if (sight == Sight::hidden || !may_insert(table_.table()))
                    rehearse_insert();
                if (sight == Sight::hidden)
                    table_.raise_duplicate(key);
                claim_if_absent(key);
            }
        });
        return claim_.has_value();
    }

    // Whether one statement can insert both rows. A rule can read its input in any way, and return
    // any number of rows for one.
    bool can_follow(const WantedRow &first, const WantedRow &next) const {
        return call_.relation_->rd_rules == nullptr && !bms_is_empty(first.given) &&
               bms_equal(first.given, next.given);
    }

    void add_current_row(Insertion &insertion) const {
        insertion.add_row([&](int number) { return current()[number]; });
    }

    // One statement for the claimed row and for as many of the following as it can take.
    void insert_from_claimed() {
        const WantedRow &first = current();
        const bool is_single =
            pending_.size() == 1 || !can_follow(first, call_.wanted(pending_[1]));
        Insertion insertion(rows_.insert_plan(first, is_single, call_.returning_));
        add_current_row(insertion);
        const auto on_stored = [&](TupleTableSlot *returned) {
            if (!claim_)
                return; // a rule's further results
            release_claim();
            NullableDatum result{};
            result.value = slot_getattr(returned, 1, &result.isnull);
            call_.answer(pending_.front(), Outcome::inserted, result);
            advance(1);
            while (!is_single && !pending_.empty() && can_follow(first, current()))
                if (find_or_claim())
                    return add_current_row(insertion);
        };
        with_spi([&] { insertion.run(on_stored); });
        if (!claim_)
            return;
        release_claim();
        if (++fruitless_inserts_ == max_fruitless_writes)
            ereport(ERROR, errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
                    errmsg("could not create a row in table \"%s\"", get_rel_name(table_.table())),
                    errdetail(
                        "A trigger keeps the row from being stored with the key that was given."));
    }

    // Raises what an insert of a new key would, so that a role that may not insert the row does not
    // learn whether its key exists.
    void rehearse_insert() const {
        in_subtransaction(
            [](int code) {
                return code == ERRCODE_UNIQUE_VIOLATION ||
                       code == ERRCODE_T_R_SERIALIZATION_FAILURE;
            },
            [&] {
                Insertion insertion(rows_.insert_plan(current(), true, call_.returning_));
                add_current_row(insertion);
                with_spi([&] { insertion.run([](TupleTableSlot *) {}); });
                return false;
            });
    }

    // The table's lock is the one that the INSERT will take. It also keeps out new partitions.
    void claim_if_absent(IndexKey key) {
        CHECK_FOR_INTERRUPTS();
        LockRelationOid(table_.table(), RowExclusiveLock);
        table_.lock_map();
        const LockId lock = table_.lock_for(key);
        const Holders holders =
            table_.lock_and_count({.key = key, .lock = &lock, .locked_index = call_.locked_index_});
        if (holders.count == 0) {
            claim_ = lock;
            return;
        }
        locks::release(lock);
        if (is_after_snapshot(holders.writer) && policies_apply(table_.table()))
            rehearse_insert();
        require_visible_writer(table_.subject(), holders.writer);
    }

    // In a run of new keys, one probe under the lock also does the work of the first look. It waits
    // for nothing, because the key may yet turn out to be a hit.
    void claim_if_plainly_new(IndexKey key) {
        const LockId lock = table_.lock_for(key);
        if (!may_insert(table_.table()) ||
            !ConditionalLockRelationOid(table_.table(), RowExclusiveLock) ||
            !table_.try_lock_map() || locks::try_acquire(lock) == LOCKACQUIRE_NOT_AVAIL)
            return;
        claim_ = lock;
        if (!table_.has_no_entry(key))
            release_claim();
        table_.require_usable_in_snapshot();
    }

    void release_claim() {
        if (const std::optional<LockId> lock = std::exchange(claim_, std::nullopt))
            locks::release(*lock);
    }

    KeyedCall &call_;
    const KeyedRows &rows_;
    const KeyedTable &table_;
    RowNumbers pending_;
    OnFound on_found_;
    std::optional<Place> last_seen_;
    std::optional<LockId> claim_; // on the key of the first pending row
    int fruitless_inserts_ = 0;
};

KeyedCall::KeyedCall(const KeyedRows &rows, Returning returning)
    : rows_(&rows), returning_(returning) {
    rows.require_select(returning);
    // While it is open, the server lets none of the user's functions alter it.
    relation_ = table_open(rows.table().table(), NoLock);
}

// Keeping the index locked spares each look-up a lock of its own.
void KeyedCall::prepare_to_update() {
    partition_lock_ = RowExclusiveLock;
    if (relation_->rd_rel->relkind == RELKIND_RELATION) {
        locked_index_ = rows_->table().partitions().index;
        LockRelationOid(locked_index_, AccessShareLock);
    }
}

RowNumbers KeyedCall::read_key(const Argument &key) {
    return take({create<WantedRow>(rows_->read_key(key)), 1});
}

RowNumbers KeyedCall::read_objects(const Argument &rows,
                                   FunctionRef<void(const WantedRow &, const Position &)> check) {
    const Argument objects = split_rows(rows);
    const std::span<WantedRow> wanted = allocate<WantedRow>(objects.size());
    // Grown block by block, a batch's memory would go back to the system after every call, and be
    // faulted in again by the next.
    if (const size_t expected = objects.size() * bytes_per_row;
        expected > ALLOCSET_DEFAULT_INITSIZE)
        context_ = AllocSetContextCreate(context_, "advisory_ingest rows", 0,
                                         std::min<size_t>(expected, ALLOCSET_DEFAULT_MAXSIZE),
                                         ALLOCSET_DEFAULT_MAXSIZE);
    in_context(context_, [&] {
        objects.for_each([&](size_t i) {
            wanted[i] = rows_->read_object(object_at(objects, i), objects.position(i));
            check(wanted[i], objects.position(i));
        });
    });
    return take(wanted);
}

RowNumbers KeyedCall::take(std::span<const WantedRow> wanted) {
    wanted_ = wanted;
    answers_ = allocate<Answer>(wanted.size());
    const std::span<size_t> order = allocate<size_t>(wanted.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, [&](size_t left, size_t right) {
        CHECK_FOR_INTERRUPTS();
        const int by_key = rows_->table().rules().compare(wanted[left].key, wanted[right].key);
        return by_key != 0 ? by_key < 0 : left < right;
    });
    return order;
}

void KeyedCall::find_or_insert(RowNumbers numbers, OnFound on_found,
                               std::optional<Place> last_seen) {
    Walk(*this, numbers, on_found, last_seen).run();
}

// Whether a query of the table would show the row.
bool KeyedCall::is_shown(const KeyedRows::Found &found) {
    if (policy_ == nullptr &&
        check_enable_rls(RelationGetRelid(relation_), InvalidOid, false) == RLS_ENABLED)
        policy_ = in_context(context_, [&] {
            return create<RowExpression>(relation_, policy_condition(relation_, ACL_SELECT_CHR));
        });
    return !found.is_detaching && (policy_ == nullptr || found.passes(*policy_));
}

void KeyedCall::answer(size_t number, Outcome outcome, NullableDatum result) {
    if (!result.isnull)
        result.value = in_context(context_, [&] {
            return returning_ == Returning::row ? datumCopy(result.value, false, -1)
                                                : Int64GetDatum(DatumGetInt64(result.value));
        });
    answers_[number] = {outcome, result};
    answered_++;
}

void KeyedCall::keep(size_t number, const KeyedRows::Found &found) {
    if (whole_row_ == nullptr && returning_ == Returning::row &&
        compat::has_virtual_columns(relation_))
        whole_row_ = in_context(context_, [&] {
            return create<RowExpression>(
                relation_, &makeVar(1, 0, relation_->rd_rel->reltype, -1, InvalidOid, 0)->xpr);
        });
    answer(number, Outcome::kept,
           whole_row_ != nullptr
               ? whole_row_->evaluate(found.row.values.data(), found.row.nulls.data(),
                                      found.place.partition)
               : rows_->result_for(found.row, returning_));
}

std::span<const KeyedCall::Answer> KeyedCall::finish() {
    Assert(answered_ == answers_.size());
    MemoryContextDelete(statement_scratch_);
    MemoryContextDelete(key_scratch_);
    table_close(relation_, NoLock);
    return answers_;
}

void KeyedCall::finish_into(const ResultRows &results, const std::array<Datum, 3> &labels) {
    for (const Answer &answer : answers_)
        in_scratch(key_scratch_, [&] {
            CHECK_FOR_INTERRUPTS();
            results.add({labels[static_cast<size_t>(answer.outcome)], answer.result.value});
        });
    finish();
}

} // namespace advisory_ingest::keyed_rows
