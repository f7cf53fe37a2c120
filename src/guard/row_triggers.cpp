#include "guard/row_triggers.h"

#include "guard/definition.h"
#include "guard/keyed_table.h"
#include "guard/rows_in_flight.h"

namespace advisory_ingest::guard {

namespace {

// A guard as one of its triggers sees it, on one leaf.
struct Site {
    const Dependencies *dependencies;
    Definition definition;
    Oid index;
    const KeyMaker *new_keys = nullptr;
    const KeyMaker *stored_keys = nullptr;
    bool skips = false;
    bool keys_may_differ = false; // see KeyExpressions
    // The row that the trigger sees is the row that is stored.
    bool insert_is_final = false;
    bool update_is_final = false;

    bool foresees_key(const TriggerData &event) const {
        return !keys_may_differ &&
               (TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? update_is_final : insert_is_final);
    }
};

Oid find_complete_index(const Definition &guard) {
    const NamedIndex index{find_index(guard.table, guard.index), guard.index};
    return index.was_complete() ? index.oid : InvalidOid;
}

// Calls on_the_way for each table from the leaf up to the guard's own.
template <typename OnTheWay>
std::optional<Definition> find_definition(const TriggerData &event, OnTheWay on_the_way) {
    for (const Oid table : table_and_ancestors(RelationGetRelid(event.tg_relation))) {
        on_the_way(table);
        for (const Definition &guard : guards_of(table))
            if (strcmp(guard.index, event.tg_trigger->tgargs[0]) == 0 &&
                std::string_view(event.tg_trigger->tgname).starts_with(guard.trigger))
                return guard;
    }
    return std::nullopt;
}

// A parallel restore can create the triggers while it still loads partitions, old duplicates and
// all. Locking the root then would deadlock with it. Every dump turns check_function_bodies off, to
// say that objects may come before what they use. So can anyone, but only an owner restores.
bool is_being_restored(const TriggerData &event) {
    if (check_function_bodies ||
        !compat::owns_relation(RelationGetRelid(event.tg_relation), GetUserId()))
        return false;
    const std::optional<Definition> guard = find_definition(event, [](Oid) {});
    return !guard || !OidIsValid(find_complete_index(*guard));
}

// Whether a trigger that fires after this one could change the row. Other guards never do.
bool is_followed_by_others(const TriggerData &event, int16 operation) {
    const TriggerDesc *triggers = CopyTriggerDesc(event.tg_relation->trigdesc);
    return std::ranges::any_of(std::span(triggers->triggers, triggers->numtriggers),
                               [&](const Trigger &other) {
                                   return strcmp(other.tgname, event.tg_trigger->tgname) > 0 &&
                                          other.tgenabled != TRIGGER_DISABLED &&
                                          TRIGGER_TYPE_MATCHES(other.tgtype, TRIGGER_TYPE_ROW,
                                                               TRIGGER_TYPE_BEFORE, operation) &&
                                          !is_claim_function(other.tgfoid);
                               });
}

Site *build_site(Dependencies &dependencies, const TriggerData &event) {
    // Even a writer straight into a partition must hold off ATTACH PARTITION further up.
    const std::optional<Definition> found =
        find_definition(event, [&](Oid table) { dependencies.add(table, RowExclusiveLock); });
    const Oid index = found ? find_complete_index(*found) : InvalidOid;
    if (!found || !OidIsValid(index))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("guard \"%s\" is broken", event.tg_trigger->tgargs[0]),
                errdetail("Its index is missing or not valid, or one of its triggers is gone."),
                errhint("Build the index under that name and call advisory_ingest.guard_unique(), "
                        "or drop trigger \"%s\".",
                        event.tg_trigger->tgname));
    dependencies.add(index);
    auto *site = create<Site>(&dependencies, found.value_or(Definition{}), index);
    const Definition &guard = site->definition;

    Relation table = table_open(guard.table, NoLock);
    Relation index_relation = index_open(index, AccessShareLock);
    const KeyExpressions foreseen = KeyExpressions::of(index_relation, table, event.tg_relation);
    site->new_keys = create<KeyMaker>(foreseen, guard.nulls_distinct);
    site->stored_keys = create<KeyMaker>(
        KeyExpressions::as_stored(index_relation, table, event.tg_relation), guard.nulls_distinct);
    site->keys_may_differ = foreseen.may_differ_from_stored;
    site->insert_is_final = !is_followed_by_others(event, TRIGGER_TYPE_INSERT);
    site->update_is_final = !is_followed_by_others(event, TRIGGER_TYPE_UPDATE);
    // A move would look like an insert, and the row be lost, if it came from outside the guard's
    // reach or through logical replication. Nor may a row be dropped for a key that can change.
    site->skips = guard.on_duplicate == OnDuplicate::skip && !table->rd_rel->relispartition &&
                  !IsLogicalWorker() && site->insert_is_final;
    index_close(index_relation, NoLock);
    table_close(table, NoLock);
    return site;
}

// What a trigger keeps for the length of a statement, whose locks keep these objects in being.
struct Binding {
    bool is_dormant;
    const Site *site = nullptr;
    const KeyedTable *table = nullptr;

    bool is_current() const {
        return table != nullptr && !site->dependencies->is_stale() && !table->is_stale();
    }
};

// Null while a restore has yet to build the index.
const Binding *bind(const TriggerData &event, FmgrInfo &call) {
    if (call.fn_extra == nullptr) {
        rows_in_flight::watch(call.fn_mcxt);
        const bool is_dormant = is_being_restored(event);
        call.fn_extra = in_context(call.fn_mcxt, [&] { return create<Binding>(is_dormant); });
    }
    Binding &binding = *static_cast<Binding *>(call.fn_extra);
    if (binding.is_dormant)
        return nullptr;
    if (binding.is_current())
        return &binding;

    const Site &site = cached<Site>(event.tg_trigger->tgoid, [&](Dependencies &dependencies) {
        return build_site(dependencies, event);
    });
    const Definition &guard = site.definition;
    binding = {false, &site, &KeyedTable::open(guard.table, site.index, guard.index)};
    binding.table->lock_for_writing();
    return &binding;
}

enum class Change { insert, update_keeping_key, update_of_key };

Change kind_of_update(const KeyedTable &table, IndexKey old_key, IndexKey new_key) {
    return table.rules().same(old_key, new_key) ? Change::update_keeping_key
                                                : Change::update_of_key;
}

// False if there is no such version, and otherwise what test(its relation, the row) says.
template <typename Test>
bool test_version(Oid leaf, ItemPointerData position, Test test) {
    Relation relation = table_open(leaf, NoLock);
    TupleTableSlot *row = table_slot_create(relation, nullptr);
    const bool passes =
        table_tuple_fetch_row_version(relation, &position, SnapshotAny, row) && test(relation, row);
    ExecDropSingleTupleTableSlot(row);
    table_close(relation, NoLock);
    return passes;
}

// An update that moves a row fires BEFORE UPDATE, deletes the row, and fires BEFORE INSERT on the
// other partition. The old version then bears a mark that says so.
Change kind_of_insert(const KeyedTable &table, const std::optional<RowInFlight> &previous,
                      IndexKey key) {
    Change change = Change::insert;
    if (previous && ItemPointerIsValid(&previous->replaces))
        test_version(previous->leaf, previous->replaces,
                     [&](Relation source, TupleTableSlot *old_row) {
                         if (!table_tuple_satisfies_snapshot(source, old_row, SnapshotSelf) &&
                             HeapTupleHeaderIndicatesMovedPartitions(
                                 ExecFetchSlotHeapTuple(old_row, false, nullptr)->t_data))
                             change = kind_of_update(table, previous->keys->key_of(old_row), key);
                         return true;
                     });
    return change;
}

// Anyone can call needs_verdict(), with any position.
bool is_within(Oid leaf, const ItemPointerData &position) {
    Relation relation = table_open(leaf, NoLock);
    const BlockNumber blocks = RelationGetNumberOfBlocks(relation);
    table_close(relation, NoLock);
    return ItemPointerIsValid(&position) && ItemPointerGetBlockNumberNoCheck(&position) < blocks;
}

bool has_key_of(const RowInFlight::Origin &origin, const RowInFlight &row, ItemPointerData stored) {
    return is_within(row.leaf, stored) &&
           test_version(origin.leaf, origin.position, [&](Relation, TupleTableSlot *old_row) {
               return test_version(row.leaf, stored, [&](Relation, TupleTableSlot *new_row) {
                   return row.table->rules().same(origin.keys->key_of(old_row),
                                                  row.keys->key_of(new_row));
               });
           });
}

// Gives the row its key's lock if the key is absent, and unlocks the statement's previous row.
Census claim(RowInFlight &row, const std::optional<RowInFlight> &previous, IndexKey key,
             const LockId &lock) {
    // An upsert comes here twice, the second time with its row locked. If it let go of the key in
    // between, a like upsert could take the key and wait for the row.
    const bool carries_over = previous && previous->lock == lock;
    if (previous && !carries_over)
        previous->unlock();

    Census census{};
    if (rows_in_flight::is_announced(*row.table, key))
        locks::acquire(lock);
    else
        census = row.table->lock_and_count(lock, key, 1);

    if (carries_over)
        previous->unlock();
    if (census.holders == 0)
        row.lock = lock;
    else
        locks::release(lock);
    return census;
}

} // namespace

bool claim_key(const TriggerData &event, FmgrInfo &call) {
    const Binding *binding = bind(event, call);
    if (binding == nullptr)
        return true;
    const Site &site = *binding->site;
    const KeyedTable &table = *binding->table;
    const bool is_update = TRIGGER_FIRED_BY_UPDATE(event.tg_event);

    RowInFlight row{call.fn_mcxt, &table, RelationGetRelid(event.tg_relation), site.stored_keys};
    const std::optional<RowInFlight> previous = rows_in_flight::take_previous(row);

    TupleTableSlot *new_row = is_update ? event.tg_newslot : event.tg_trigslot;
    // The executor sets this later, for the same reason: a generated column may use it.
    new_row->tts_tableOid = row.leaf;
    const IndexKey key = site.new_keys->key_of(new_row);
    row.needs_verdict = !site.foresees_key(event);
    const IndexKey old_key = is_update ? site.stored_keys->key_of(event.tg_trigslot) : IndexKey{};
    if (is_update)
        row.replaces = event.tg_trigslot->tts_tid;
    if (!old_key.empty())
        row.old_key = table.lock_for(old_key);

    const Change change =
        is_update ? kind_of_update(table, old_key, key) : kind_of_insert(table, previous, key);
    const bool only_moves = !is_update && change == Change::update_keeping_key;
    if (only_moves && previous && std::exchange(row.needs_verdict, false))
        row.should_have_key_of = {previous->leaf, previous->replaces, previous->keys};
    if (!key.empty() && (only_moves || change != Change::update_keeping_key))
        row.new_key = table.hash(key);
    if (!row.new_key || change == Change::update_keeping_key) {
        if (previous) {
            previous->unlock();
            row.needs_verdict |= previous->old_key_is_taken;
        }
    } else if (const Census census = claim(row, previous, key, table.lock_for(*row.new_key));
               census.holders > 0) {
        if (site.skips && change == Change::insert) {
            require_visible_writer(table.subject(), census.holder_writer);
            return false;
        }
        row.needs_verdict = true;
    }
    rows_in_flight::add(row);
    return true;
}

bool needs_verdict(Oid leaf, ItemPointerData position, std::string_view guard) {
    const std::optional<RowInFlight> row = rows_in_flight::take_stored(leaf, guard);
    if (!row)
        return true;
    if (row->new_key)
        row->table->note_stored(leaf, *row->new_key);
    row->unlock();
    return row->needs_verdict ||
           (row->should_have_key_of && !has_key_of(*row->should_have_key_of, *row, position));
}

void give_verdict(const TriggerData &event, FmgrInfo &call) {
    const Binding *binding = bind(event, call);
    if (binding == nullptr)
        return;
    const KeyMaker &keys = *binding->site->stored_keys;
    IndexKey key = keys.key_of(event.tg_trigslot);
    if (TRIGGER_FIRED_BY_UPDATE(event.tg_event)) {
        const IndexKey old_key = std::exchange(key, keys.key_of(event.tg_newslot));
        if (binding->table->rules().same(old_key, key))
            return;
    }
    if (key.empty())
        return;
    binding->table->note_stored(RelationGetRelid(event.tg_relation), binding->table->hash(key));
    // A foreseen key is here because it was taken when its row came, and a unique index would have
    // raised there and then. So it need not wait for whoever has since set about the holder.
    binding->table->require_unique(key, binding->site->foresees_key(event) ? ChangingRow::count
                                                                           : ChangingRow::await);
}

} // namespace advisory_ingest::guard
