#include "keyed_rows/upsert.h"

#include "keyed_rows/keyed_call.h"
#include "keyed_rows/row_updates.h"
#include "server/rights.h"

namespace advisory_ingest::keyed_rows {

namespace {

// The column that tells the newer of two rows.
class Version {
public:
    Version(Relation table, const char *name)
        : name_(name), number_(get_attnum(RelationGetRelid(table), name)) {
        if (number_ <= 0)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("argument \"newer\" names no column of table \"%s\": \"%s\"",
                           RelationGetRelationName(table), name));
        const auto *column = TupleDescAttr(RelationGetDescr(table), number_ - 1);
        if (column->attgenerated != '\0' || column->attidentity == ATTRIBUTE_IDENTITY_ALWAYS)
            ereport(ERROR, errcode(ERRCODE_GENERATED_ALWAYS),
                    errmsg("generated column \"%s\" cannot be the version", name),
                    errdetail("Each object must bring its own version."));
        collation_ = column->attcollation;
        const Oid type = column->atttypid;
        order_ = &lookup_type_cache(type, TYPECACHE_CMP_PROC_FINFO)->cmp_proc_finfo;
        if (!OidIsValid(order_->fn_oid))
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
                    errmsg("column \"%s\" cannot be the version", name),
                    errdetail("Its type %s has no order.", format_type_be(type)));
    }

    void require_in(const WantedRow &wanted, const Position &position) const {
        if (!bms_is_member(number_, wanted.given) || wanted[number_].isnull)
            ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                    errmsg("the version of %s is missing or null", position.describe()),
                    errdetail("It needs a value for column \"%s\".", name_));
    }

    // A row with no version is older than all.
    bool is_newer(const WantedRow &wanted, const Row &stored) const {
        return stored[number_].isnull ||
               DatumGetInt32(FunctionCall2Coll(order_, collation_, wanted[number_].value,
                                               stored[number_].value)) > 0;
    }

private:
    const char *name_;
    AttrNumber number_;
    Oid collation_;
    FmgrInfo *order_;
};

class Upsert {
public:
    Upsert(const KeyedRows &rows, const char *newer)
        : rows_(rows), call_(rows, Returning::row), table_(call_.relation()),
          updates_(rows.table(), table_) {
        const Oid table = RelationGetRelid(table_);
        if (!table_->rd_islocaltemp)
            PreventCommandIfReadOnly("upsert_rows()");
        may_update_ = has_right_on(table, ACL_UPDATE, {});
        if (!may_update_ && !may_insert(table))
            raise_no_right();
        call_.prepare_to_update();
        if (table_->rd_rules != nullptr)
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("cannot upsert into table \"%s\", which has rules",
                           RelationGetRelationName(table_)));
        if (newer != nullptr)
            version_.emplace(table_, newer);
    }

    void run(const Argument &objects, const ResultRows &results) {
        const RowNumbers all = call_.read_objects(
            objects, [&](const WantedRow &wanted, const Position &at) { check(wanted, at); });
        call_.find_or_insert(all, [&](RowNumbers pending, const KeyedRows::Found &found) {
            return keep_or_lock(pending.front(), found, [&] { return with_first_key(pending); });
        });
        for (int fruitless = 0; !locked_.empty();) {
            const size_t answered = call_.answered();
            update_locked();
            fruitless = call_.answered() == answered ? fruitless + 1 : 0;
            if (fruitless == max_fruitless_writes)
                ereport(ERROR, errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
                        errmsg("could not update a row in table \"%s\"",
                               RelationGetRelationName(table_)),
                        errdetail("A trigger or a policy keeps the update from reaching it."));
        }
        updates_.close();
        call_.finish_into(results, {CStringGetTextDatum("inserted"), CStringGetTextDatum("updated"),
                                    CStringGetTextDatum("kept")});
    }

private:
    // A row, and the objects with its key that have no answer yet. The first is to update it.
    struct Locked {
        RowNumbers objects;
        Place place;
        bool is_updated = false;
    };

    [[noreturn]] void raise_no_right() const {
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, RelationGetRelationName(table_));
        pg_unreachable();
    }

    // The statements would refuse a generated column too, but a stale object reaches none of them.
    void check(const WantedRow &wanted, const Position &position) const {
        if (version_)
            version_->require_in(wanted, position);
        for (const Cell &cell : wanted.cells) {
            const auto *column = TupleDescAttr(RelationGetDescr(table_), cell.column - 1);
            if (column->attgenerated != '\0' || (column->attidentity == ATTRIBUTE_IDENTITY_ALWAYS &&
                                                 !contains(rows_.key_columns(), cell.column)))
                ereport(ERROR, errcode(ERRCODE_GENERATED_ALWAYS),
                        errmsg("%s has a value for generated column \"%s\"", position.describe(),
                               NameStr(column->attname)));
        }
    }

    bool has_writable_field(const WantedRow &wanted) const {
        return std::ranges::any_of(wanted.cells, [&](const Cell &cell) {
            return TupleDescAttr(RelationGetDescr(table_), cell.column - 1)->attidentity !=
                   ATTRIBUTE_IDENTITY_ALWAYS;
        });
    }

    RowNumbers with_first_key(RowNumbers numbers) const {
        const IndexKey key = call_.wanted(numbers.front()).key;
        return {numbers.begin(), std::find_if(numbers.begin() + 1, numbers.end(), [&](size_t next) {
                    CHECK_FOR_INTERRUPTS();
                    return !rows_.table().rules().same(key, call_.wanted(next).key);
                })};
    }

    // As KeyedCall::OnFound. with_its_key() gives the object and those that follow it for that row.
    size_t keep_or_lock(size_t number, const KeyedRows::Found &found,
                        FunctionRef<RowNumbers()> with_its_key, bool was_skipped = false) {
        const WantedRow &wanted = call_.wanted(number);
        if (found.is_superseded)
            raise_if_snapshot_is_kept();
        if (version_ ? !version_->is_newer(wanted, found.row) : !has_writable_field(wanted)) {
            call_.keep(number, found);
            return 1;
        }
        require_right_to_update(found);
        if (was_skipped) {
            call_.keep(number, found);
            return 1;
        }
        if (!updates_.lock(found.place)) {
            raise_if_snapshot_is_kept();
            return 0;
        }
        updates_.add(found, wanted, columns_to_assign(wanted, found.row));
        const Locked locked{with_its_key(), found.place};
        in_context(context_, [&] { locked_.push_back(locked); });
        return locked.objects.size();
    }

    static void raise_if_snapshot_is_kept() {
        if (IsolationUsesXactSnapshot())
            ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                    errmsg("could not serialize access due to concurrent update"),
                    errhint("Retry the whole transaction."));
    }

    // What locking a row takes. An UPDATE would pass over a row that its policies refuse, and the
    // object would be lost; this raises, as ON CONFLICT DO UPDATE does.
    void require_right_to_update(const KeyedRows::Found &found) {
        if (!may_update_)
            raise_no_right();
        if (policy_ == nullptr && policies_apply(RelationGetRelid(table_)))
            policy_ = in_context(context_, [&] {
                return create<RowExpression>(table_, policy_condition(table_, ACL_UPDATE_CHR));
            });
        if (policy_ != nullptr && !found.passes(*policy_))
            ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                    errmsg("row to be updated violates row-level security policy (USING "
                           "expression) for table \"%s\"",
                           RelationGetRelationName(table_)));
    }

    // A part of the key that stays as it is needs no right, and no lock that foreign keys wait for.
    const Bitmapset *columns_to_assign(const WantedRow &wanted, const Row &stored) const {
        Bitmapset *columns = bms_copy(wanted.given);
        for (const AttrNumber number : rows_.key_columns()) {
            if (!bms_is_member(number, columns))
                continue;
            const auto *column = TupleDescAttr(RelationGetDescr(table_), number - 1);
            const NullableDatum sent = wanted[number];
            if (sent.isnull == stored[number].isnull &&
                (sent.isnull || datum_image_eq(sent.value, stored[number].value, column->attbyval,
                                               column->attlen)))
                columns = bms_del_member(columns, number);
        }
        return bms_is_empty(columns) ? wanted.given : columns;
    }

    // One round, which leaves in locked_ the rows of the next.
    void update_locked() {
        std::swap(locked_, updating_);
        locked_.clear();
        updates_.run([&](size_t index, NullableDatum row, const Place &place) {
            Locked &locked = updating_[index];
            call_.answer(locked.objects.front(), Outcome::updated, row);
            locked = {locked.objects.subspan(1), place, true};
        });
        // An update that did not happen was skipped by a trigger if its row is as it was. If not, a
        // trigger has changed the row, and the object is judged again.
        for (const Locked &locked : updating_)
            call_.find_or_insert(
                locked.objects,
                [&](RowNumbers pending, const KeyedRows::Found &found) {
                    const bool was_skipped =
                        !locked.is_updated && pending.size() == locked.objects.size() &&
                        found.place == locked.place && updates_.can_be_skipped(found.place);
                    return keep_or_lock(
                        pending.front(), found, [&] { return pending; }, was_skipped);
                },
                locked.place);
    }

    const KeyedRows &rows_;
    KeyedCall call_;
    Relation table_;
    RowUpdates updates_;
    std::optional<Version> version_;
    bool may_update_;
    RowExpression *policy_ = nullptr;
    MemoryContext context_ = CurrentMemoryContext;
    Vector<Locked> locked_; // numbered as in updates_
    Vector<Locked> updating_;
};

} // namespace

void upsert_rows(Oid table, Oid index, const Argument &rows, const char *newer,
                 const ResultRows &results) {
    // Before any weaker lock, with which it would deadlock with CREATE INDEX and then ALTER TABLE.
    LockRelationOid(table, RowExclusiveLock);
    Upsert(KeyedRows::open(table, index, IdAsKey::if_alone), newer).run(rows, results);
}

} // namespace advisory_ingest::keyed_rows
