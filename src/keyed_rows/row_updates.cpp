#include "keyed_rows/row_updates.h"

#include "catalog/guard_definition.h"

namespace advisory_ingest::keyed_rows {

RowUpdates::OpenPartition RowUpdates::open(Oid partition) {
    const size_t index = std::ranges::lower_bound(partitions_, partition, {}, &OpenPartition::oid) -
                         partitions_.begin();
    if (index == partitions_.size() || partitions_[index].oid != partition) {
        in_context(context_, [&] {
            Relation relation = table_open(partition, RowExclusiveLock);
            const auto [scope, compared] = UpdatePlans::scope_of(keyed_, partition);
            partitions_.push_back(
                {partition, relation, table_slot_create(relation, nullptr), scope, compared});
        });
        std::rotate(partitions_.begin() + index, partitions_.end() - 1, partitions_.end());
    }
    return partitions_[index];
}

void RowUpdates::close() {
    for (const OpenPartition &partition : partitions_) {
        ExecDropSingleTupleTableSlot(partition.slot);
        table_close(partition.relation, NoLock);
    }
}

// It does not follow the row to its next version: that may be one to keep, and so not to lock, or
// lie in another partition.
bool RowUpdates::lock(const Place &place) {
    const OpenPartition partition = open(place.partition);
    ItemPointerData position = place.position;
    TM_FailureData failure;
    const TM_Result result = table_tuple_lock(partition.relation, &position, GetActiveSnapshot(),
                                              partition.slot, GetActiveSnapshot()->curcid,
                                              LockTupleNoKeyExclusive, LockWaitBlock, 0, &failure);
    ExecClearTuple(partition.slot);
    if (result == TM_SelfModified)
        ereport(ERROR, errcode(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION),
                errmsg("row to be updated was already modified by a policy of table \"%s\"",
                       RelationGetRelationName(table_)));
    if (result != TM_Ok && result != TM_Updated && result != TM_Deleted)
        elog(ERROR, "unexpected table_tuple_lock status: %u", result);
    return result == TM_Ok;
}

bool RowUpdates::can_be_skipped(const Place &place) {
    const TriggerDesc *triggers = CopyTriggerDesc(open(place.partition).relation->trigdesc);
    return triggers != nullptr &&
           std::ranges::any_of(
               std::span(triggers->triggers, triggers->numtriggers), [](const Trigger &trigger) {
                   return TRIGGER_FOR_ROW(trigger.tgtype) && TRIGGER_FOR_BEFORE(trigger.tgtype) &&
                          !is_claim_function(trigger.tgfoid);
               });
}

void RowUpdates::add(const KeyedRows::Found &found, const WantedRow &wanted,
                     const Bitmapset *columns) {
    const OpenPartition partition = open(found.place.partition);
    in_context(context_, [&] {
        Bitmapset *compared = nullptr;
        Vector<Datum> values;
        for (int number = -1; (number = bms_next_member(partition.compared, number)) >= 0;) {
            const auto *column = TupleDescAttr(RelationGetDescr(table_), number - 1);
            if (found.row[number].isnull)
                continue;
            compared = bms_add_member(compared, number);
            values.push_back(datumCopy(found.row[number].value, column->attbyval, column->attlen));
        }
        updates_.push_back({updates_.size(),
                            {partition.scope, bms_copy(columns), compared},
                            found.place,
                            &wanted,
                            values});
    });
}

void RowUpdates::run(OnUpdated on_updated) {
    std::ranges::sort(updates_, [](const Update &left, const Update &right) {
        CHECK_FOR_INTERRUPTS();
        const int by_form = left.form.compare(right.form);
        return by_form != 0 ? by_form < 0 : left.number < right.number;
    });
    MemoryContext scratch = create_scratch_context();
    for (const Update *first = updates_.begin(); first != updates_.end();) {
        const Update *end = std::find_if<const Update *>(
            first, updates_.end(), [&](auto &next) { return next.form.compare(first->form) != 0; });
        in_scratch(scratch, [&] { run_statement({first, end}, on_updated); });
        first = end;
    }
    MemoryContextDelete(scratch);
    updates_.clear();
}

void RowUpdates::run_statement(std::span<const Update> updates, OnUpdated on_updated) {
    const UpdatePlan plan =
        UpdatePlans::of(RelationGetRelid(table_)).plan_for(table_, updates.front().form);
    Tuplestorestate *rows = tuplestore_begin_heap(false, false, work_mem);
    Vector<Datum> values;
    Vector<bool> nulls;
    const auto add = [&](NullableDatum field) {
        values.push_back(field.value);
        nulls.push_back(field.isnull);
    };
    for (const Update &update : updates) {
        CHECK_FOR_INTERRUPTS();
        values.clear();
        nulls.clear();
        add({UInt64GetDatum(update.number), false});
        add({ObjectIdGetDatum(update.place.partition), false});
        add({PointerGetDatum(&update.place.position), false});
        for (int number = -1; (number = bms_next_member(plan.form.assigned, number)) >= 0;)
            add((*update.wanted)[number]);
        for (const Datum value : update.compared)
            add({value, false});
        tuplestore_putvalues(rows, plan.input, values.data(), nulls.data());
    }

    const auto on_row = [&](TupleTableSlot *returned) {
        slot_getallattrs(returned);
        const Datum *fields = returned->tts_values;
        const Place place{DatumGetObjectId(fields[2]),
                          *reinterpret_cast<ItemPointer>(DatumGetPointer(fields[3]))};
        open(place.partition);
        on_updated(DatumGetUInt64(fields[1]), {fields[0], false}, place);
    };
    Receiver receiver(on_row);
    // One plan serves any number of rows.
    EphemeralNamedRelationData input{
        {pstrdup(UpdatePlan::input_name), InvalidOid, plan.input, ENR_NAMED_TUPLESTORE, 1}, rows};
    with_spi([&] {
        in_context(CurrentMemoryContext, [&] { SPI_register_relation(&input); });
        plan.statement->run_into(receiver, {}, {});
    });
    tuplestore_end(rows);
}

} // namespace advisory_ingest::keyed_rows
