#include "guard/row_triggers.h"

#include "catalog/indexes.h"
#include "catalog/inheritance.h"
#include "guard/guard_setup.h"
#include "guard/partition_lock.h"
#include "guard/rows_in_flight.h"
#include "guard/skipping.h"

namespace advisory_ingest::guard {

namespace {

// It locks none of the tables from the partition up to the guard's own: whatever changes the guard
// locks the partition too.
std::optional<GuardDefinition> find_definition(const TriggerData &event,
                                               Dependencies &dependencies) {
    for (const Oid table : table_and_ancestors(RelationGetRelid(event.tg_relation))) {
        dependencies.add(table);
        if (const auto guard = guard_on(table, event.tg_trigger->tgargs[0]);
            guard && std::string_view(event.tg_trigger->tgname).starts_with(guard->trigger))
            return guard;
    }
    return std::nullopt;
}

Oid find_valid_index(const std::optional<GuardDefinition> &guard) {
    return guard ? valid_copy_of(guard->table, find_index(guard->table, guard->index)) : InvalidOid;
}

// A parallel restore can create the triggers while it still loads partitions, old duplicates and
// all. Anyone can claim to be restoring, but only an owner is believed.
bool awaits_restored_index(const TriggerData &event) {
    return may_be_restoring() &&
           compat::owns_relation(RelationGetRelid(event.tg_relation), GetUserId()) &&
           !OidIsValid(find_valid_index(find_definition(event, *create<Dependencies>())));
}

// A guard as a connection keeps it for one trigger, between statements.
struct OpenGuard {
    GuardDefinition definition;
    KeyedTable table;
};

OpenGuard *open_guard(Dependencies &dependencies, const TriggerData &event) {
    const Oid partition = RelationGetRelid(event.tg_relation);
    const char *name = event.tg_trigger->tgargs[0];
    const auto guard = find_definition(event, dependencies);
    if (const Oid index = find_valid_index(guard); guard && OidIsValid(index))
        return create<OpenGuard>(*guard, KeyedTable(dependencies, guard->table, index, partition));
    // TimescaleDB copies a table's triggers to its chunks, and fires no event trigger for them.
    if (!event.tg_relation->rd_rel->relispartition && has_superclass(partition))
        raise_inheritance(name);
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("guard \"%s\" is broken", name),
            errdetail("Its index is missing or not valid, or one of its triggers is gone."),
            errhint("Build the index under that name and call advisory_ingest.guard_unique(), "
                    "or drop trigger \"%s\".",
                    event.tg_trigger->tgname));
}

// Whether a trigger that fires after this one could change the row. Other guards never do.
bool is_followed_by_others(const TriggerData &event, int16 operation) {
    if (event.tg_relation->trigdesc == nullptr)
        return false;
    // Looking up a function can rebuild the relation's description.
    Vector<Oid> functions;
    const TriggerDesc &triggers = *event.tg_relation->trigdesc;
    for (const Trigger &other : std::span(triggers.triggers, triggers.numtriggers))
        if (TRIGGER_TYPE_MATCHES(other.tgtype, TRIGGER_TYPE_ROW, TRIGGER_TYPE_BEFORE, operation) &&
            other.tgenabled != TRIGGER_DISABLED &&
            strcmp(other.tgname, event.tg_trigger->tgname) > 0)
            functions.push_back(other.tgfoid);
    return !std::ranges::all_of(functions, is_claim_function);
}

// What a trigger keeps for the length of a statement. Keys are computed from the partition's own
// index, as the executor computes that index's entries.
struct TriggerState {
    const OpenGuard *guard = nullptr; // null while a restore has yet to build the index
    Oid index = InvalidOid;
    const KeyMaker *new_keys = nullptr;
    const KeyMaker *stored_keys = nullptr;
    // The key that the trigger sees is the key that is stored.
    bool insert_is_final = false;
    bool update_is_final = false;
    bool skips = false; // unless a later trigger could change the key
    Skipper *skipper = nullptr;
    bool last_key_was_taken = false;

    bool foresees_key(const TriggerData &event) const {
        return TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? update_is_final : insert_is_final;
    }
    void read_index(const TriggerData &event, Oid partitions_index);
};

void TriggerState::read_index(const TriggerData &event, Oid partitions_index) {
    const GuardDefinition &definition = guard->definition;
    Relation relation = index_open(partitions_index, AccessShareLock);
    const KeyExpressions stored = KeyExpressions::as_executed(relation, event.tg_relation);
    const KeyExpressions foreseen = stored.before_storing(event.tg_relation);
    index_close(relation, NoLock);
    stored_keys = create<KeyMaker>(stored, definition.nulls_distinct);
    new_keys = foreseen.columns == stored.columns
                   ? stored_keys
                   : create<KeyMaker>(foreseen, definition.nulls_distinct);

    const bool no_trigger_follows = !is_followed_by_others(event, TRIGGER_TYPE_INSERT);
    insert_is_final = no_trigger_follows && !foreseen.may_differ_from_stored;
    update_is_final =
        !is_followed_by_others(event, TRIGGER_TYPE_UPDATE) && !foreseen.may_differ_from_stored;
    skips = definition.skips && no_trigger_follows;
    index = partitions_index;
}

TriggerState *start_statement(const TriggerData &event) {
    if (awaits_restored_index(event))
        return create<TriggerState>();
    const auto &guard = cached<OpenGuard>(event.tg_trigger->tgoid, [&](Dependencies &dependencies) {
        return open_guard(dependencies, event);
    });
    if (const Oid table = guard.definition.table; table != RelationGetRelid(event.tg_relation)) {
        keep_out_new_partitions(table, event.tg_relation);
        if (event.tg_relation->rd_createSubid != InvalidSubTransactionId)
            keep_out_writers(table);
    }
    guard.table.lock_map();
    return create<TriggerState>(&guard);
}

// Null while a restore has yet to build the index.
TriggerState *state_of(const TriggerData &event, FmgrInfo &call) {
    if (call.fn_extra == nullptr) {
        rows_in_flight::watch(call.fn_mcxt);
        call.fn_extra = in_context(call.fn_mcxt, [&] { return start_statement(event); });
    }
    auto *state = static_cast<TriggerState *>(call.fn_extra);
    if (state->guard == nullptr)
        return nullptr;
    // REINDEX CONCURRENTLY can replace the index between two rows.
    const Oid index = state->guard->table.partition(RelationGetRelid(event.tg_relation)).index;
    if (index != state->index || state->new_keys == nullptr || state->stored_keys == nullptr)
        in_context(call.fn_mcxt, [&] { state->read_index(event, index); });
    return state;
}

// An update that moves a row fires BEFORE UPDATE, deletes the row, and fires BEFORE INSERT on the
// other partition. The old version then bears a mark that says so.
bool only_moves(const RowInFlight &update, IndexKey key) {
    ItemPointerData position = update.replaces;
    if (!ItemPointerIsValid(&position) || update.needs_recheck)
        return false;
    Relation source = table_open(update.partition, NoLock);
    TupleTableSlot *old_row = table_slot_create(source, nullptr);
    const bool keeps_key = table_tuple_fetch_row_version(source, &position, SnapshotAny, old_row) &&
                           !table_tuple_satisfies_snapshot(source, old_row, SnapshotSelf) &&
                           HeapTupleHeaderIndicatesMovedPartitions(
                               ExecFetchSlotHeapTuple(old_row, false, nullptr)->t_data) &&
                           update.table->rules().same(update.keys->key_of(old_row), key);
    ExecDropSingleTupleTableSlot(old_row);
    table_close(source, NoLock);
    return keeps_key;
}

// Gives the row its key's lock if the key is absent, and unlocks the statement's previous row.
Holders claim(RowInFlight &row, const std::optional<RowInFlight> &previous,
              const KeySearch &search) {
    // An upsert comes here twice, the second time with its row locked. If it let go of the key in
    // between, a like upsert could take the key and wait for the row.
    const bool carries_over = previous && previous->lock == *search.lock;
    if (previous && !carries_over)
        previous->unlock();
    const Holders holders = row.table->lock_and_count(search);
    if (carries_over)
        previous->unlock();
    if (holders.count == 0)
        row.lock = *search.lock;
    else
        locks::release(*search.lock);
    return holders;
}

} // namespace

bool claim_key(const TriggerData &event, FmgrInfo &call) {
    TriggerState *state = state_of(event, call);
    if (state == nullptr)
        return true;
    const KeyedTable &table = state->guard->table;
    const bool is_update = TRIGGER_FIRED_BY_UPDATE(event.tg_event);

    RowInFlight row{call.fn_mcxt, &table, RelationGetRelid(event.tg_relation), state->index,
                    state->stored_keys};
    const std::optional<RowInFlight> previous = rows_in_flight::take_previous(row);
    row.needs_recheck = !state->foresees_key(event);
    if (is_update)
        row.replaces = event.tg_trigslot->tts_tid;

    TupleTableSlot *new_row = is_update ? event.tg_newslot : event.tg_trigslot;
    // The executor sets this later, for the same reason: a generated column may use it.
    new_row->tts_tableOid = row.partition;
    const IndexKey key = state->new_keys->key_of(new_row);
    if (!key.empty() &&
        !(is_update && table.rules().same(state->stored_keys->key_of(event.tg_trigslot), key)))
        row.new_key = table.hash(key);

    if (!row.new_key || (!is_update && previous && only_moves(*previous, key))) {
        if (previous)
            previous->unlock();
    } else {
        const bool may_skip =
            state->skips && !is_update && !(previous && ItemPointerIsValid(&previous->replaces));
        const LockId lock = table.lock_for(*row.new_key);
        const Holders holders = claim(row, previous,
                                      {.key = key,
                                       .is_likely_present = state->last_key_was_taken,
                                       .lock = &lock,
                                       .locked_index = state->index,
                                       .reads_all_versions = may_skip});
        state->last_key_was_taken = holders.count > 0;
        row.needs_recheck |= holders.count > 0;
        // A row must not give way to one that new transactions no longer see. And if the
        // transaction has deleted a row with this key, it may be moving an old duplicate.
        if (may_skip && holders.is_any_attached && !holders.were_more) {
            if (state->skipper == nullptr)
                state->skipper = in_context(call.fn_mcxt, [&] {
                    return create<Skipper>(state->guard->definition, table, event.tg_relation);
                });
            if (state->skipper->try_skip(new_row)) {
                require_visible_writer(table.subject(), holders.writer);
                return false;
            }
        }
    }
    rows_in_flight::add(row);
    return true;
}

bool needs_recheck(Oid partition, std::string_view guard) {
    const std::optional<RowInFlight> row = rows_in_flight::take_stored(partition, guard);
    if (!row)
        return true;
    if (row->new_key)
        row->table->note_stored(partition, row->index, *row->new_key);
    row->unlock();
    return row->needs_recheck;
}

void recheck_key(const TriggerData &event, FmgrInfo &call) {
    const TriggerState *state = state_of(event, call);
    if (state == nullptr)
        return;
    const KeyMaker &keys = *state->stored_keys;
    const KeyedTable &table = state->guard->table;
    const bool is_update = TRIGGER_FIRED_BY_UPDATE(event.tg_event);
    const IndexKey key = keys.key_of(is_update ? event.tg_newslot : event.tg_trigslot);
    if (key.empty() || (is_update && table.rules().same(keys.key_of(event.tg_trigslot), key)))
        return;
    table.note_stored(RelationGetRelid(event.tg_relation), state->index, table.hash(key));
    // A foreseen key is here because it was taken when its row came, and a unique index would have
    // raised there and then. So it need not wait for whoever has since begun to update or delete
    // the row that has it.
    if (table.is_duplicate(key,
                           state->foresees_key(event) ? ChangingRow::count : ChangingRow::await))
        table.raise_duplicate(key, state->skips && !is_update
                                       ? obstacle_to_skipping(state->guard->definition, table)
                                       : nullptr);
}

} // namespace advisory_ingest::guard
