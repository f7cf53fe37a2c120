// How a ShardTable stores a row: through the heap, or by a statement where that must fire a
// trigger.
#include "counter/shard_table.h"

namespace advisory_ingest {

// An update keeps its key, and checking that for uniqueness would walk all its old versions.
void ShardTable::add_index_entries(HeapTuple row, bool is_new) {
    std::array<Datum, value_column> values;
    std::array<bool, value_column> nulls;
    heap_deform_tuple(row, RelationGetDescr(table_), values.data(), nulls.data());
    for (const Oid id : oids(RelationGetIndexList(table_))) {
        Relation index = open_shard_index(counter_.subject.name, id, RowExclusiveLock);
        if (index->rd_index->indisready)
            index_insert(index, values.data(), nulls.data(), &row->t_self, table_,
                         is_new ? UNIQUE_CHECK_YES : UNIQUE_CHECK_NO, !is_new,
                         BuildIndexInfo(index));
        index_close(index, NoLock);
    }
}

bool ShardTable::needs_executor() const {
    const TupleConstr *constraints = RelationGetDescr(table_)->constr;
    return table_->trigdesc != nullptr || (constraints != nullptr && constraints->num_check > 0);
}

// Returns the row's address. The row is locked or new, so the statement waits for nobody.
ItemPointerData ShardTable::execute(Statement &write, std::initializer_list<Datum> values) const {
    ItemPointerData address;
    as_role(counter_.owner, [&] {
        // The plan is kept, and a table that is small now may not stay so.
        set_config_option("enable_seqscan", "off", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE,
                          true, 0, false);
        with_spi([&] {
            const std::optional<Datum> written =
                write.run(values, {.snapshot = GetLatestSnapshot()}) == 1 ? result_field(0, 0)
                                                                          : std::nullopt;
            if (!written)
                elog(ERROR, "could not write a locked shard");
            address = *reinterpret_cast<ItemPointer>(DatumGetPointer(*written));
        });
    });
    return address;
}

// The stored product is kept, as an equal one can have other bytes and so rule out a HOT update.
ItemPointerData ShardTable::update_directly(ItemPointerData address, int32 number, int64 value) {
    if (!table_tuple_fetch_row_version(table_, &address, SnapshotAny, slot_))
        elog(ERROR, "could not fetch a locked shard");
    slot_getallattrs(slot_);
    std::array values{slot_->tts_values[product_column - 1], Int32GetDatum(number),
                      Int64GetDatum(value)};
    HeapTuple row = heap_form_tuple(RelationGetDescr(table_), values.data(), slot_->tts_isnull);
    ExecClearTuple(slot_);

    compat::update_heap_row(table_, &address, row);
    if (!HeapTupleIsHeapOnly(row))
        add_index_entries(row, false);
    return row->t_self;
}

ItemPointerData ShardTable::write_value(const Shard &shard, int64 value) {
    return needs_executor() ? execute(*counter_.statements.update,
                                      {PointerGetDatum(&shard.address), Int64GetDatum(value)})
                            : update_directly(shard.address, shard.number, value);
}

void ShardTable::remove(const Shard &shard) {
    ItemPointerData address = shard.address;
    if (needs_executor())
        execute(*counter_.statements.remove, {PointerGetDatum(&address)});
    else
        simple_heap_delete(table_, &address);
}

void ShardTable::insert(Datum product, int32 number, int64 value) {
    if (needs_executor()) {
        execute(*counter_.statements.insert,
                {product, Int32GetDatum(number), Int64GetDatum(value)});
        return;
    }
    std::array values{product, Int32GetDatum(number), Int64GetDatum(value)};
    std::array<bool, values.size()> nulls{};
    HeapTuple row = heap_form_tuple(RelationGetDescr(table_), values.data(), nulls.data());
    simple_heap_insert(table_, row);
    add_index_entries(row, true);
}

} // namespace advisory_ingest
