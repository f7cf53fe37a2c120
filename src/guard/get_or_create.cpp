#include "guard/get_or_create.h"

#include "engine/json_rows.h"
#include "guard/guard_ddl.h"
#include "guard/rows_in_flight.h"
#include "guard/target.h"

namespace advisory_ingest::guard {

namespace {

// An insert that yields no row has lost a race with a plain writer, and the next look finds the
// winner. If that keeps happening, a trigger is dropping the row.
constexpr int max_fruitless_inserts = 10;

struct Outcome {
    bool created;
    NullableDatum result;
};

// Sees what a new statement would see, earlier calls included.
std::optional<NullableDatum> look_up(const Target &target, IndexKey key, Returning returning) {
    CommandCounterIncrement();
    PushActiveSnapshot(GetTransactionSnapshot());
    std::optional<NullableDatum> result;
    if (const std::optional<Target::Found> found = target.find(key)) {
        result = target.result_for(*found, returning);
        if (!result)
            target.table().raise_duplicate(key);
    }
    PopActiveSnapshot();
    return result;
}

// One call's hold on its table.
class Call {
public:
    Call(Oid table, const char *index, Returning returning)
        : table_(table), returning_(returning), target_(&Target::open(table, index)) {
        if (returning == Returning::id && target_->identity().id == InvalidAttrNumber)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("table \"%s\" has no id column", get_rel_name(table)),
                    errdetail("The id is an integer primary key, or else the only serial or "
                              "identity column."),
                    errhint("Use get_or_create(), which returns whole rows."));
        target_->require_select(returning);
    }

    const Target &target() const { return *target_; }

    Outcome get_or_create(const WantedRow &wanted) {
        if (target_->last_key_was_new)
            if (const auto result = create_if_plainly_new(wanted))
                return {true, *result};

        for (int inserts = 0; inserts < max_fruitless_inserts;) {
            CHECK_FOR_INTERRUPTS();
            const std::optional<NullableDatum> found = look_up(*target_, wanted.key, returning_);
            target_->last_key_was_new = !found;
            if (found)
                return {false, *found};

            const KeyedTable &table = prepare_to_write();
            const LockId lock = table.lock_for(wanted.key);
            const Census census = table.lock_and_count(lock, wanted.key, 1);
            if (census.holders > 0) {
                locks::release(lock);
                require_visible_writer(table.subject(), census.holder_writer);
            } else if (const auto result = insert_and_unlock(wanted, lock)) {
                return {true, *result};
            } else {
                inserts++;
            }
        }
        ereport(
            ERROR, errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
            errmsg("could not create a row in table \"%s\"", get_rel_name(table_)),
            errdetail("A trigger keeps the row from being stored with the key that was given."));
        pg_unreachable();
    }

private:
    // The lock waits out ATTACH PARTITION, after which there is more to probe.
    const KeyedTable &prepare_to_write() {
        LockRelationOid(table_, RowExclusiveLock);
        if (target_->table().is_stale()) {
            Target &current = Target::open(table_, target_->table().subject().name);
            if (current.description()->natts != target_->description()->natts)
                ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
                        errmsg("table \"%s\" was altered during the call", get_rel_name(table_)));
            target_ = &current;
        }
        return target_->table();
    }

    // In a run of new keys, one probe under the lock also does the work of the first look. It waits
    // for nothing, because the key may yet turn out to be a hit.
    std::optional<NullableDatum> create_if_plainly_new(const WantedRow &wanted) {
        const KeyedTable &table = target_->table();
        const LockId lock = table.lock_for(wanted.key);
        table.require_usable_in_snapshot();
        if (!ConditionalLockRelationOid(table_, RowExclusiveLock) || table.is_stale() ||
            locks::try_acquire(lock) == LOCKACQUIRE_NOT_AVAIL)
            return std::nullopt;
        if (table.has_no_entry(wanted.key))
            return insert_and_unlock(wanted, lock);
        locks::release(lock);
        return std::nullopt;
    }

    // The key is locked and absent. Announcing that spares the guard a probe of its own.
    std::optional<NullableDatum> insert_and_unlock(const WantedRow &wanted, const LockId &lock) {
        const RowInFlight announcement{.statement = this,
                                       .table = &target_->table(),
                                       .lock = lock,
                                       .needs_verdict = false,
                                       .announced = wanted.key};
        rows_in_flight::add(announcement);
        const std::optional<NullableDatum> result = target_->writer().insert(wanted, returning_);
        rows_in_flight::take_previous(announcement);
        announcement.unlock();
        return result;
    }

    Oid table_;
    Returning returning_;
    Target *target_;
};

std::span<WantedRow> read_rows(const Target &target, const Argument &rows) {
    Conversion &to_jsonb = *create<Conversion>(ColumnType{JSONBOID}, Conversion::Purpose::value);
    const Argument objects = split_rows(rows, to_jsonb, false);
    const std::span<WantedRow> wanted = allocate<WantedRow>(objects.size());
    objects.for_each([&](size_t i) {
        if (objects.nulls[i])
            objects.position(i).raise_null();
        Jsonb *object = DatumGetJsonbP(to_jsonb.from(objects.type, objects.values[i]));
        JsonbValue value;
        if (!JsonbExtractScalar(&object->root, &value))
            JsonbToJsonbValue(object, &value);
        wanted[i] = target.read_object(value, objects.position(i));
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
    Call call = is_index(target)
                    ? Call(table_of_index(target), NamedIndex::of(target).name, Returning::id)
                    : Call(target, nullptr, Returning::id);
    return call.get_or_create(call.target().read_key(key)).result;
}

void get_or_create(Oid table, Oid index, const Argument &rows, const ResultRows &results) {
    if (OidIsValid(index) && table_of_index(index) != table)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not an index for table \"%s\"", get_rel_name(index),
                       get_rel_name(table)));
    Call call(table, OidIsValid(index) ? NamedIndex::of(index).name : nullptr, Returning::row);
    const std::span<WantedRow> wanted = read_rows(call.target(), rows);
    const std::span<Outcome> outcomes = allocate<Outcome>(wanted.size());

    MemoryContext context = CurrentMemoryContext;
    MemoryContext scratch = create_scratch_context();
    for (const size_t i : in_key_order(wanted, call.target().table().rules()))
        in_scratch(scratch, [&] {
            outcomes[i] = call.get_or_create(wanted[i]);
            Datum &row = outcomes[i].result.value;
            row = in_context(context, [&] { return datumCopy(row, false, -1); });
        });
    for (const Outcome &outcome : outcomes)
        in_scratch(scratch, [&] {
            results.add({BoolGetDatum(outcome.created), outcome.result.value});
        });
}

} // namespace advisory_ingest::guard
