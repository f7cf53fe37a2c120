#include "guard/row_triggers.h"

#include "catalog/indexes.h"
#include "catalog/inheritance.h"
#include "guard/guard_setup.h"
#include "guard/partition_lock.h"
#include "guard/rows_in_flight.h"
#include "guard/running_statement.h"
#include "server/catalog.h"

namespace advisory_ingest::guard {

namespace {

// A guard as one of its triggers sees it, on one partition. It is kept between statements.
struct Site {
    GuardDefinition definition;
    KeyedTable table;
};

// Calls on_the_way for each table from the partition up to the guard's own. It locks none of them:
// whatever changes the guard locks the partition too.
template <typename OnTheWay>
std::optional<GuardDefinition> find_definition(const TriggerData &event, OnTheWay on_the_way) {
    for (const Oid table : table_and_ancestors(RelationGetRelid(event.tg_relation))) {
        on_the_way(table);
        for (const GuardDefinition &guard : guards_of(table))
            if (strcmp(guard.index, event.tg_trigger->tgargs[0]) == 0 &&
                std::string_view(event.tg_trigger->tgname).starts_with(guard.trigger))
                return guard;
    }
    return std::nullopt;
}

Oid find_valid_index(const std::optional<GuardDefinition> &guard) {
    return guard ? valid_copy_of(guard->table, find_index(guard->table, guard->index)) : InvalidOid;
}

// Every dump turns this off, to say that objects may come before what they use.
bool may_be_restoring() {
    return !check_function_bodies;
}

// A parallel restore can create the triggers while it still loads partitions, old duplicates and
// all. Anyone can claim to be restoring, but only an owner is believed.
bool awaits_restored_index(const TriggerData &event) {
    return may_be_restoring() &&
           compat::owns_relation(RelationGetRelid(event.tg_relation), GetUserId()) &&
           !OidIsValid(find_valid_index(find_definition(event, [](Oid) {})));
}

// TimescaleDB copies a table's triggers to its chunks, and fires no event trigger for them.
void refuse_chunk(const TriggerData &event) {
    CatalogRows{InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid,
                RelationGetRelid(event.tg_relation)}
        .for_each([&](HeapTuple row, TupleDesc) {
            const Oid parent = reinterpret_cast<Form_pg_inherits>(GETSTRUCT(row))->inhparent;
            if (const auto guard = guard_on(parent, event.tg_trigger->tgargs[0]);
                guard && has_inheritance_children(parent))
                raise_inheritance(*guard);
        });
}

Site *build_site(Dependencies &dependencies, const TriggerData &event) {
    const std::optional<GuardDefinition> guard =
        find_definition(event, [&](Oid table) { dependencies.add(table); });
    if (const Oid index = find_valid_index(guard); guard && OidIsValid(index))
        return create<Site>(*guard, KeyedTable(dependencies, guard->table, index, guard->index,
                                               RelationGetRelid(event.tg_relation)));
    refuse_chunk(event);
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("guard \"%s\" is broken", event.tg_trigger->tgargs[0]),
            errdetail("Its index is missing or not valid, or one of its triggers is gone."),
            errhint("Build the index under that name and call advisory_ingest.guard_unique(), "
                    "or drop trigger \"%s\".",
                    event.tg_trigger->tgname));
    pg_unreachable();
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
struct Binding {
    const Site *site = nullptr; // null while a restore has yet to build the index
    Oid index = InvalidOid;
    const KeyMaker *new_keys = nullptr;
    const KeyMaker *stored_keys = nullptr;
    std::optional<RunningStatement> statement = std::nullopt; // if it may skip rows
    // The key that the trigger sees is the key that is stored.
    bool insert_is_final = false;
    bool update_is_final = false;
    mutable bool last_key_was_taken = false;
    mutable const KeyMaker *bounds = nullptr; // the partition's, as its predicate

    const KeyedTable &table() const { return site->table; }
    bool foresees_key(const TriggerData &event) const {
        return TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? update_is_final : insert_is_final;
    }
    void read_index(const TriggerData &event, const FmgrInfo &call);
};

void Binding::read_index(const TriggerData &event, const FmgrInfo &call) {
    const GuardDefinition &guard = site->definition;
    Relation relation = index_open(index, AccessShareLock);
    const KeyExpressions stored = KeyExpressions::as_executed(relation, event.tg_relation);
    const KeyExpressions foreseen = stored.before_storing(event.tg_relation);
    index_close(relation, NoLock);
    stored_keys = create<KeyMaker>(stored, guard.nulls_distinct);
    new_keys = foreseen.columns == stored.columns
                   ? stored_keys
                   : create<KeyMaker>(foreseen, guard.nulls_distinct);

    const bool no_trigger_follows = !is_followed_by_others(event, TRIGGER_TYPE_INSERT);
    insert_is_final = no_trigger_follows && !foreseen.may_differ_from_stored;
    update_is_final =
        !is_followed_by_others(event, TRIGGER_TYPE_UPDATE) && !foreseen.may_differ_from_stored;
    // A row is lost if it is dropped while it moves: from outside the guard's reach, through
    // logical replication or through a dump. Nor may it be dropped for a key that a trigger can
    // change.
    if (TRIGGER_FIRED_BEFORE(event.tg_event) && guard.on_duplicate == OnDuplicate::skip &&
        no_trigger_follows && !IsLogicalWorker() && !may_be_restoring() &&
        !get_rel_relispartition(guard.table))
        statement = RunningStatement(event, call, guard.table);
}

Binding *start_binding(const TriggerData &event) {
    if (awaits_restored_index(event))
        return create<Binding>();
    const Site &site = cached<Site>(event.tg_trigger->tgoid, [&](Dependencies &dependencies) {
        return build_site(dependencies, event);
    });
    if (const Oid guarded = site.definition.table; guarded != RelationGetRelid(event.tg_relation)) {
        keep_out_new_partitions(guarded, event.tg_relation);
        if (event.tg_relation->rd_createSubid != InvalidSubTransactionId)
            keep_out_writers(guarded);
    }
    site.table.lock_map();
    return create<Binding>(&site);
}

// Null while a restore has yet to build the index.
const Binding *bind(const TriggerData &event, FmgrInfo &call) {
    if (call.fn_extra == nullptr) {
        rows_in_flight::watch(call.fn_mcxt);
        call.fn_extra = in_context(call.fn_mcxt, [&] { return start_binding(event); });
    }
    Binding &binding = *static_cast<Binding *>(call.fn_extra);
    if (binding.site == nullptr)
        return nullptr;
    // REINDEX CONCURRENTLY can replace the index between two rows.
    const Oid index = binding.table().partition(RelationGetRelid(event.tg_relation)).index;
    if (std::exchange(binding.index, index) != index || binding.new_keys == nullptr)
        in_context(call.fn_mcxt, [&] { binding.read_index(event, call); });
    return &binding;
}

enum class Change { insert, update_keeping_key, update_of_key };

Change kind_of_update(const KeyedTable &table, IndexKey old_key, IndexKey new_key) {
    return table.rules().same(old_key, new_key) ? Change::update_keeping_key
                                                : Change::update_of_key;
}

// False if there is no such version, and otherwise what test(its relation, the row) says.
template <typename Test>
bool test_version(Oid partition, ItemPointerData position, Test test) {
    Relation relation = table_open(partition, NoLock);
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
        test_version(previous->partition, previous->replaces,
                     [&](Relation source, TupleTableSlot *old_row) {
                         if (!table_tuple_satisfies_snapshot(source, old_row, SnapshotSelf) &&
                             HeapTupleHeaderIndicatesMovedPartitions(
                                 ExecFetchSlotHeapTuple(old_row, false, nullptr)->t_data))
                             change = kind_of_update(table, previous->keys->key_of(old_row), key);
                         return true;
                     });
    return change;
}

// Anyone can call the function of the WHEN clause, with any position.
bool is_within(Oid partition, const ItemPointerData &position) {
    Relation relation = table_open(partition, NoLock);
    const BlockNumber blocks = RelationGetNumberOfBlocks(relation);
    table_close(relation, NoLock);
    return ItemPointerIsValid(&position) && ItemPointerGetBlockNumberNoCheck(&position) < blocks;
}

bool has_key_of(const RowInFlight::Origin &origin, const RowInFlight &row, ItemPointerData stored) {
    return is_within(row.partition, stored) &&
           test_version(origin.partition, origin.position, [&](Relation, TupleTableSlot *old_row) {
               return test_version(row.partition, stored, [&](Relation, TupleTableSlot *new_row) {
                   return row.table->rules().same(origin.keys->key_of(old_row),
                                                  row.keys->key_of(new_row));
               });
           });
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

// A row must not give way to one that new transactions no longer see. And if the transaction has
// deleted a row with this key, it may be moving an old duplicate.
bool may_give_way_to(const Holders &holders) {
    return holders.is_any_attached && !holders.were_more;
}

// A row that does not belong in its partition is left for the server to refuse. Otherwise a role
// that may write one partition could test the keys of the others.
bool belongs_in(Relation partition, TupleTableSlot *row, const Binding &binding,
                const FmgrInfo &call) {
    if (binding.bounds == nullptr)
        binding.bounds = in_context(call.fn_mcxt, [&] {
            List *condition = RelationGetPartitionQual(partition);
            return create<KeyMaker>(KeyExpressions{NIL, condition}.planned(), false);
        });
    return binding.bounds->passes_predicate(row);
}

} // namespace

bool claim_key(const TriggerData &event, FmgrInfo &call) {
    const Binding *binding = bind(event, call);
    if (binding == nullptr)
        return true;
    const KeyedTable &table = binding->table();
    const bool is_update = TRIGGER_FIRED_BY_UPDATE(event.tg_event);

    RowInFlight row{call.fn_mcxt, &table, RelationGetRelid(event.tg_relation), binding->index,
                    binding->stored_keys};
    const std::optional<RowInFlight> previous = rows_in_flight::take_previous(row);

    TupleTableSlot *new_row = is_update ? event.tg_newslot : event.tg_trigslot;
    // The executor sets this later, for the same reason: a generated column may use it.
    new_row->tts_tableOid = row.partition;
    const IndexKey key = binding->new_keys->key_of(new_row);
    row.needs_recheck = !binding->foresees_key(event);
    const IndexKey old_key =
        is_update ? binding->stored_keys->key_of(event.tg_trigslot) : IndexKey{};
    if (is_update)
        row.replaces = event.tg_trigslot->tts_tid;
    if (!old_key.empty())
        row.old_key = table.lock_for(old_key);

    const Change change =
        is_update ? kind_of_update(table, old_key, key) : kind_of_insert(table, previous, key);
    const bool only_moves = !is_update && change == Change::update_keeping_key;
    if (only_moves && previous && std::exchange(row.needs_recheck, false))
        row.should_have_key_of = {previous->partition, previous->replaces, previous->keys};
    if (only_moves && !key.empty())
        row.old_key = table.lock_for(key);
    if (!key.empty() && (only_moves || change != Change::update_keeping_key))
        row.new_key = table.hash(key);
    if (!row.new_key || change == Change::update_keeping_key) {
        if (previous) {
            previous->unlock();
            row.needs_recheck |= previous->old_key_is_taken;
        }
    } else {
        const bool may_skip =
            binding->statement && binding->statement->only_inserts() && change == Change::insert;
        const LockId lock = table.lock_for(*row.new_key);
        const Holders holders = claim(row, previous,
                                      {.key = key,
                                       .is_likely_present = binding->last_key_was_taken,
                                       .lock = &lock,
                                       .locked_index = binding->index,
                                       .reads_all_versions = may_skip});
        binding->last_key_was_taken = holders.count > 0;
        if (may_skip && may_give_way_to(holders) &&
            belongs_in(event.tg_relation, new_row, *binding, call)) {
            binding->statement->check_policies(new_row);
            require_visible_writer(table.subject(), holders.writer);
            return false;
        }
        row.needs_recheck |= holders.count > 0;
    }
    rows_in_flight::add(row);
    return true;
}

bool needs_recheck(Oid partition, ItemPointerData position, std::string_view guard) {
    const std::optional<RowInFlight> row = rows_in_flight::take_stored(partition, guard);
    if (!row)
        return true;
    if (row->new_key)
        row->table->note_stored(partition, row->index, *row->new_key);
    row->unlock();
    return row->needs_recheck || row->old_key_is_taken ||
           (row->should_have_key_of && !has_key_of(*row->should_have_key_of, *row, position));
}

void recheck_key(const TriggerData &event, FmgrInfo &call) {
    const Binding *binding = bind(event, call);
    if (binding == nullptr)
        return;
    const KeyMaker &keys = *binding->stored_keys;
    const KeyedTable &table = binding->table();
    IndexKey key = keys.key_of(event.tg_trigslot);
    if (TRIGGER_FIRED_BY_UPDATE(event.tg_event)) {
        const IndexKey old_key = std::exchange(key, keys.key_of(event.tg_newslot));
        if (table.rules().same(old_key, key))
            return;
    }
    if (key.empty())
        return;
    table.note_stored(RelationGetRelid(event.tg_relation), binding->index, table.hash(key));
    rows_in_flight::note_taken(table, table.lock_for(key));
    // A foreseen key is here because it was taken when its row came, and a unique index would have
    // raised there and then. So it need not wait for whoever has since begun to update or delete
    // the holder.
    table.require_unique(key,
                         binding->foresees_key(event) ? ChangingRow::count : ChangingRow::await);
}

} // namespace advisory_ingest::guard
