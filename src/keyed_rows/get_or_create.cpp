#include "keyed_rows/get_or_create.h"

#include "catalog/indexes.h"
#include "keyed_rows/keyed_rows.h"
#include "keys/json_rows.h"
#include "server/rights.h"
#include "server/row_security.h"

namespace advisory_ingest::keyed_rows {

namespace {

// An insert that yields no row has lost a race with a plain writer, and the next look finds the
// winner. If that keeps happening, a trigger is dropping the row.
constexpr int max_fruitless_inserts = 10;

struct Outcome {
    bool created;
    NullableDatum result;
};

// One call's hold on its table.
class Call {
public:
    Call(Oid table, Oid index, Returning returning)
        : table_(table), returning_(returning), rows_(&KeyedRows::open(table, index)) {
        if (returning == Returning::id && rows_->identity().id == InvalidAttrNumber)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("table \"%s\" has no id column", get_rel_name(table)),
                    errdetail("The id is an integer primary key, or else the only serial or "
                              "identity column."),
                    errhint("Use get_or_create(), which returns whole rows."));
        rows_->require_select(returning);
        // While it is open, the server lets none of the user's functions alter it.
        relation_ = table_open(table, NoLock);
    }

    const KeyedRows &rows() const { return *rows_; }

    // Takes the rows in that order. The results are allocated in the current context.
    std::span<Outcome> get_or_create(std::span<const WantedRow> wanted,
                                     std::span<const size_t> order) {
        wanted_ = wanted;
        pending_ = order;
        outcomes_ = allocate<Outcome>(wanted.size());
        MemoryContext statement_scratch = create_scratch_context();
        while (!pending_.empty())
            if (find_or_claim())
                in_scratch(statement_scratch, [&] { insert_from_claimed(); });
        MemoryContextDelete(statement_scratch);
        MemoryContextDelete(key_scratch_);
        table_close(relation_, NoLock);
        return outcomes_;
    }

private:
    const WantedRow &current() const { return wanted_[pending_.front()]; }

    // Moves on to the next row.
    void answer(bool created, NullableDatum result) {
        if (!result.isnull)
            result.value = in_context(context_, [&] {
                return returning_ == Returning::row ? datumCopy(result.value, false, -1)
                                                    : Int64GetDatum(DatumGetInt64(result.value));
            });
        outcomes_[pending_.front()] = {created, result};
        pending_ = pending_.subspan(1);
        fruitless_inserts_ = 0;
    }

    // What a query of the table would return for the row; nothing if it would not show the row.
    std::optional<NullableDatum> result_for(const KeyedRows::Found &found) {
        Datum *values = found.row.values.data();
        bool *nulls = found.row.nulls.data();
        in_context(context_, [&] {
            if (policy_ == nullptr && check_enable_rls(table_, InvalidOid, false) == RLS_ENABLED)
                policy_ =
                    create<RowExpression>(relation_, policy_condition(relation_, ACL_SELECT_CHR));
            if (whole_row_ == nullptr && returning_ == Returning::row &&
                compat::has_virtual_columns(relation_))
                whole_row_ = create<RowExpression>(
                    relation_, &makeVar(1, 0, relation_->rd_rel->reltype, -1, InvalidOid, 0)->xpr);
        });
        if (found.is_detaching ||
            (policy_ != nullptr && !policy_->is_true(values, nulls, found.partition)))
            return std::nullopt;
        return whole_row_ != nullptr ? whole_row_->evaluate(values, nulls, found.partition)
                                     : rows_->result_for(found.row, returning_);
    }

    // Sees what a new statement would see, earlier calls included. Also tells whether any row has
    // the key, be it hidden.
    std::pair<std::optional<NullableDatum>, bool> look_up(IndexKey key) {
        CommandCounterIncrement();
        PushActiveSnapshot(GetTransactionSnapshot());
        const Vector<KeyedRows::Found> rows = rows_->find(key);
        std::optional<NullableDatum> result;
        for (size_t i = 0; i < rows.size() && !result; i++)
            result = result_for(rows[i]);
        PopActiveSnapshot();
        return {result, !rows.empty()};
    }

    // Answers for the current row if its key is present. If not, claims the key and returns true.
    bool find_or_claim() {
        in_scratch(key_scratch_, [&] {
            CHECK_FOR_INTERRUPTS();
            const IndexKey key = current().key;
            if (rows_->last_key_was_new)
                claim_if_plainly_new(key);
            while (!claim_) {
                const auto [result, is_taken] = look_up(key);
                rows_->last_key_was_new = !is_taken;
                if (result) {
                    answer(false, *result);
                    return;
                }
                if (is_taken || !may_insert(table_))
                    rehearse_insert();
                if (is_taken)
                    rows_->table().raise_duplicate(key);
                claim_if_absent(key);
            }
        });
        return claim_.has_value();
    }

    // Whether one statement can insert both rows. A rule can read its input in any way, and return
    // any number of rows for one.
    bool can_follow(const WantedRow &first, const WantedRow &next) const {
        return relation_->rd_rules == nullptr && !bms_is_empty(first.given) &&
               bms_equal(first.given, next.given);
    }

    void add_current_row(Insertion &insertion) const {
        const Row &row = current().row;
        insertion.add_row([&](int number) {
            return NullableDatum{row.values[number - 1], row.nulls[number - 1]};
        });
    }

    // One statement for the claimed row and for as many of the following as it can take.
    void insert_from_claimed() {
        const WantedRow &first = current();
        const bool is_single = pending_.size() == 1 || !can_follow(first, wanted_[pending_[1]]);
        Insertion insertion(rows_->insert_plan(first, is_single, returning_));
        add_current_row(insertion);
        const auto on_stored = [&](TupleTableSlot *returned) {
            if (!claim_)
                return; // a rule's further results
            release_claim();
            NullableDatum result{};
            result.value = slot_getattr(returned, 1, &result.isnull);
            answer(true, result);
            while (!is_single && !pending_.empty() && can_follow(first, current()))
                if (find_or_claim())
                    return add_current_row(insertion);
        };
        with_spi([&] { insertion.run(on_stored); });
        if (!claim_)
            return;
        release_claim();
        if (++fruitless_inserts_ == max_fruitless_inserts)
            ereport(ERROR, errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
                    errmsg("could not create a row in table \"%s\"", get_rel_name(table_)),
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
                Insertion insertion(rows_->insert_plan(current(), true, returning_));
                add_current_row(insertion);
                with_spi([&] { insertion.run([](TupleTableSlot *) {}); });
                return false;
            });
    }

    // The table's lock is the one that the INSERT will take. It also keeps out new partitions.
    void claim_if_absent(IndexKey key) {
        CHECK_FOR_INTERRUPTS();
        const KeyedTable &table = rows_->table();
        LockRelationOid(table_, RowExclusiveLock);
        table.lock_map();
        const LockId lock = table.lock_for(key);
        const Holders holders = table.lock_and_count({.key = key, .lock = &lock});
        if (holders.count == 0) {
            claim_ = lock;
            return;
        }
        locks::release(lock);
        if (is_after_snapshot(holders.writer) && policies_apply(table_))
            rehearse_insert();
        require_visible_writer(table.subject(), holders.writer);
    }

    // In a run of new keys, one probe under the lock also does the work of the first look. It waits
    // for nothing, because the key may yet turn out to be a hit.
    void claim_if_plainly_new(IndexKey key) {
        const KeyedTable &table = rows_->table();
        const LockId lock = table.lock_for(key);
        if (!may_insert(table_) || !ConditionalLockRelationOid(table_, RowExclusiveLock) ||
            !table.try_lock_map() || locks::try_acquire(lock) == LOCKACQUIRE_NOT_AVAIL)
            return;
        claim_ = lock;
        if (!table.has_no_entry(key))
            release_claim();
        table.require_usable_in_snapshot();
    }

    void release_claim() {
        if (const std::optional<LockId> lock = std::exchange(claim_, std::nullopt))
            locks::release(*lock);
    }

    Oid table_;
    Relation relation_;
    Returning returning_;
    KeyedRows *rows_;
    RowExpression *policy_ = nullptr;
    RowExpression *whole_row_ = nullptr; // with its virtual columns
    MemoryContext context_ = CurrentMemoryContext;
    MemoryContext key_scratch_ = create_scratch_context();

    std::span<const WantedRow> wanted_;
    std::span<Outcome> outcomes_;
    std::span<const size_t> pending_; // indexes into both
    std::optional<LockId> claim_;     // on the key of the first pending row
    int fruitless_inserts_ = 0;
};

std::span<WantedRow> read_rows(const KeyedRows &table, const Argument &rows) {
    const Argument objects = split_rows(rows);
    const std::span<WantedRow> wanted = allocate<WantedRow>(objects.size());
    objects.for_each([&](size_t i) {
        wanted[i] = table.read_object(object_at(objects, i), objects.position(i));
    });
    return wanted;
}

// Calls that all claim their keys in this order cannot deadlock. The first of equal keys creates.
std::span<size_t> in_key_order(std::span<const WantedRow> wanted, const KeyRules &rules) {
    const std::span<size_t> order = allocate<size_t>(wanted.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, [&](size_t left, size_t right) {
        CHECK_FOR_INTERRUPTS();
        const int by_key = rules.compare(wanted[left].key, wanted[right].key);
        return by_key != 0 ? by_key < 0 : left < right;
    });
    return order;
}

} // namespace

NullableDatum get_or_create_id(Oid target, const Argument &key) {
    if (get_rel_name(target) == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("relation with OID %u does not exist", target));
    const Oid table = IndexGetRelation(target, true);
    Call call = OidIsValid(table) ? Call(table, target, Returning::id)
                                  : Call(target, InvalidOid, Returning::id);
    return call.get_or_create(std::array{call.rows().read_key(key)}, std::array<size_t, 1>{})[0]
        .result;
}

void get_or_create(Oid table, Oid index, const Argument &rows, const ResultRows &results) {
    if (OidIsValid(index) && table_of_index(index) != table)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not an index for table \"%s\"", get_rel_name(index),
                       get_rel_name(table)));
    Call call(table, index, Returning::row);
    const std::span<WantedRow> wanted = read_rows(call.rows(), rows);
    const std::span<const Outcome> outcomes =
        call.get_or_create(wanted, in_key_order(wanted, call.rows().table().rules()));

    MemoryContext scratch = create_scratch_context();
    for (const Outcome &outcome : outcomes)
        in_scratch(scratch, [&] {
            results.add({BoolGetDatum(outcome.created), outcome.result.value});
        });
}

} // namespace advisory_ingest::keyed_rows
