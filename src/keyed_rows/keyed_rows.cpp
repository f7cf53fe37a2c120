#include "keyed_rows/keyed_rows.h"

#include "catalog/indexes.h"
#include "server/neighbours.h"
#include "server/rights.h"

namespace advisory_ingest::keyed_rows {

namespace {

Expression *foreseeable_default(Relation table, AttrNumber number) {
    const auto *column = TupleDescAttr(RelationGetDescr(table), number - 1);
    watch_domain(column->atttypid);
    Node *value = build_column_default(table, number);
    if (value == nullptr)
        value = reinterpret_cast<Node *>(
            makeNullConst(column->atttypid, column->atttypmod, column->attcollation));
    return contain_volatile_functions(value) ? nullptr : create<Expression>(value);
}

// Only the key's own index is an arbiter, so that other violations are still raised.
const char *on_conflict_clause(Relation index) {
    const char *clause = "";
    if (index->rd_index->indisunique)
        with_exact_output([&] {
            Node *predicate = stored_tree(index->rd_indextuple, Anum_pg_index_indpred);
            List *names = deparse_context_for("target", index->rd_index->indrelid);
            clause = psprintf(
                " ON CONFLICT (%s) WHERE %s DO NOTHING",
                pg_get_indexdef_columns(RelationGetRelid(index), false),
                predicate != nullptr ? deparse_expression(predicate, names, false, false) : "true");
        });
    return clause;
}

} // namespace

// The index is looked up again by its name, which stays when promote() replaces it while we wait
// for the table's lock.
KeyedRows &KeyedRows::open(Oid table, Oid index, IdAsKey id_as_key) {
    if (OidIsValid(index)) {
        const char *name = get_rel_name(index);
        LockRelationOid(table, AccessShareLock);
        if (name != nullptr && get_rel_name(index) == nullptr)
            if (const Oid successor = find_index(table, name); OidIsValid(successor))
                index = successor;
    }
    const std::array<uint32, 2> key{OidIsValid(index) ? index : table,
                                    OidIsValid(index) ? 0 : static_cast<uint32>(id_as_key)};
    return cached<KeyedRows>(
        std::string_view(reinterpret_cast<const char *>(key.data()), sizeof key),
        [&](Dependencies &dependencies) {
            return create<KeyedRows>(dependencies, table, index, id_as_key);
        });
}

KeyedRows::KeyedRows(Dependencies &dependencies, Oid table, Oid named_index, IdAsKey id_as_key) {
    dependencies.add(table, AccessShareLock);
    Relation relation = table_open(table, NoLock);
    const char kind = relation->rd_rel->relkind;
    if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not a table", RelationGetRelationName(relation)));
    require_own_rows(table, "get-or-create and upsert_rows");
    description_ = CreateTupleDescCopy(RelationGetDescr(relation));
    identity_ = RowIdentity::of(relation);
    table_ = create<KeyedTable>(
        dependencies, table,
        OidIsValid(named_index) ? named_index : choose_index(relation, identity_, id_as_key));
    const PartitionList list = table_->partitions();

    Relation index_relation = index_open(list.index, AccessShareLock);
    const FormData_pg_index &index = *index_relation->rd_index;
    if (!list.guard && !(index.indisunique && index.indimmediate))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("index \"%s\" does not keep its keys unique", table_->subject().name),
                errdetail("It must have a guard, or be unique and not deferrable."));
    const bool nulls_distinct =
        list.guard ? list.guard->nulls_distinct : !index.indnullsnotdistinct;
    plan_inserts(relation, index_relation);
    read_index(relation, index_relation, nulls_distinct);
    // Or the call would deadlock with REINDEX TABLE when it comes to write.
    index_close(index_relation, AccessShareLock);
    for (AttrNumber number = 1; number <= description_->natts; number++)
        if (!TupleDescAttr(description_, number - 1)->attisdropped)
            columns_.push_back(SettableColumn::of(relation, number));
    row_reader_ = create<RowReader>(relation, columns_, RowReader::Options{});
    table_close(relation, NoLock);

    scratch_row_ = ExecStoreAllNullTuple(MakeSingleTupleTableSlot(description_, &TTSOpsVirtual));
}

void KeyedRows::read_index(Relation table, Relation index, bool nulls_distinct) {
    const KeyExpressions expressions =
        KeyExpressions::as_defined(index, table).before_storing(table);
    keys_ = create<KeyMaker>(expressions.planned(), nulls_distinct);

    key_columns_ = KeyExpressions{expressions.columns, NIL}.columns_read();
    const Vector<AttrNumber> inputs = expressions.columns_read();
    if (key_columns_.empty() || std::ranges::min(inputs) <= 0)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("the index must be on columns, not on a constant or the whole row"));
    Vector<ColumnType> types;
    for (const AttrNumber number : key_columns_) {
        const auto *column = TupleDescAttr(description_, number - 1);
        types.push_back({column->atttypid, column->atttypmod});
    }
    key_reader_ = create<KeyReader>(std::span<const ColumnType>(types));
    for (const AttrNumber number : inputs)
        inputs_.push_back({number, foreseeable_default(table, number)});
}

void KeyedRows::plan_inserts(Relation table, Relation index) {
    const auto columns = allocate_zeroed<InsertPlans::Column>(description_->natts + 1);
    for (int i = 0; i < description_->natts; i++)
        columns[i + 1] = {NameStr(TupleDescAttr(description_, i)->attname),
                          TupleDescAttr(description_, i)->atttypid};
    insert_plans_ = create<InsertPlans>(RelationGetRelid(table), columns);
    const char *on_conflict = on_conflict_clause(index);
    return_row_ = psprintf("%s RETURNING ROW(target.*)::%s", on_conflict,
                           format_type_be_qualified(table->rd_rel->reltype));
    if (identity_.id != InvalidAttrNumber)
        return_id_ = psprintf("%s RETURNING %s::pg_catalog.int8", on_conflict,
                              quote_identifier(columns[identity_.id].name));
}

InsertPlan KeyedRows::insert_plan(const WantedRow &first, bool is_single,
                                  Returning returning) const {
    return insert_plans_->plan_for(
        {first.given, is_single, returning == Returning::id ? return_id_ : return_row_});
}

WantedRow KeyedRows::read_key(const Argument &key) const {
    const std::span<Datum> parts = allocate<Datum>(key_columns_.size());
    key.for_each([&](size_t index) { key_reader_->read(key, index, parts); });

    Vector<Cell> cells;
    for (size_t i = 0; i < parts.size(); i++)
        cells.push_back({parts[i], static_cast<uint16>(key_columns_[i]), false});
    return with_key(cells, key.position(0));
}

WantedRow KeyedRows::read_object(Jsonb *object, const Position &position) const {
    Vector<Cell> cells;
    row_reader_->read(object, position, cells);
    for (Cell &cell : cells) {
        const SettableColumn &column = columns_[cell.column];
        // The statement takes a value of a domain for checked.
        if (cell.is_null && column.type.type != column.conversion->base_type())
            domain_check(0, true, column.type.type, nullptr, nullptr);
        cell.column = column.number;
    }
    return with_key(cells, position);
}

WantedRow KeyedRows::with_key(std::span<Cell> cells, const Position &position) const {
    std::ranges::sort(cells, {}, &Cell::column);
    WantedRow wanted{cells};
    for (const Cell &cell : cells)
        wanted.given = bms_add_member(wanted.given, cell.column);

    for (const auto [number, default_value] : inputs_) {
        const bool is_given = bms_is_member(number, wanted.given);
        if (!is_given && default_value == nullptr)
            ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                    errmsg("%s has no value for column \"%s\"", position.describe(),
                           NameStr(TupleDescAttr(description_, number - 1)->attname)),
                    errdetail("Index \"%s\" depends on it, and its default is volatile.",
                              table_->subject().name));
        set_input(number, is_given ? wanted[number] : default_value->evaluate());
    }

    wanted.key = keys_->key_of(scratch_row_);
    if (!wanted.key.empty())
        return wanted;
    if (!keys_->passes_predicate(scratch_row_))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("%s is outside the predicate of index \"%s\"", position.describe(),
                       table_->subject().name));
    ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
            errmsg("the key of %s is missing or has a null", position.describe()));
}

void KeyedRows::set_input(AttrNumber number, NullableDatum value) const {
    scratch_row_->tts_values[number - 1] = value.value;
    scratch_row_->tts_isnull[number - 1] = value.isnull;
}

void KeyedRows::require_select(Returning returning) const {
    Vector<AttrNumber> columns;
    columns.push_back(returning == Returning::row ? AttrNumber{InvalidAttrNumber} : identity_.id);
    for (const Input &input : inputs_)
        columns.push_back(input.number);
    require_schema_usage(table_->table());
    if (!may_select(table_->table(), columns))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table_->table()));
}

// The order of remove_duplicates: by identity with nulls last, then by place.
bool KeyedRows::is_older(const Found &left, const Found &right) const {
    for (const AttrNumber number : identity_.columns) {
        const int i = number - 1;
        if (left.row.nulls[i] != right.row.nulls[i])
            return right.row.nulls[i];
        if (left.row.nulls[i])
            continue;
        const auto *column = TupleDescAttr(description_, i);
        if (const int32 order = DatumGetInt32(FunctionCall2Coll(
                &lookup_type_cache(column->atttypid, TYPECACHE_CMP_PROC_FINFO)->cmp_proc_finfo,
                column->attcollation, left.row.values[i], right.row.values[i])))
            return order < 0;
    }
    return left.place < right.place;
}

KeyedRows::Found KeyedRows::read_found(const Partition &partition, Relation relation,
                                       TupleTableSlot *slot) const {
    const bool is_superseded = IsolationUsesXactSnapshot() &&
                               !table_tuple_satisfies_snapshot(relation, slot, SnapshotSelf);
    HeapTuple tuple = ExecCopySlotHeapTuple(slot);
    TupleDesc layout = RelationGetDescr(relation);
    if (partition.table != table_->table()) {
        if (TupleConversionMap *map = convert_tuples_by_name(layout, description_)) {
            tuple = execute_attr_map_tuple(tuple, map);
            layout = description_;
        }
    }
    const Row row{allocate<Datum>(description_->natts), allocate<bool>(description_->natts)};
    heap_deform_tuple(tuple, layout, row.values.data(), row.nulls.data());
    return {row, {partition.table, slot->tts_tid}, partition.is_detaching, is_superseded};
}

Vector<KeyedRows::Found> KeyedRows::find(IndexKey key, Oid locked_index,
                                         LOCKMODE partition_lock) const {
    Vector<Found> rows;
    const auto start = [&] {
        table_->require_usable_in_snapshot();
        rows.clear();
    };
    const auto visit = [&](const Partition &partition, Relation relation, TupleTableSlot *version) {
        // The row's toasted values are read later.
        if (partition.table != table_->table())
            LockRelationOid(partition.table, partition_lock);
        rows.push_back(read_found(partition, relation, version));
        return true;
    };
    table_->for_each_version({.key = key,
                              .locked_index = locked_index,
                              .partition_lock = partition_lock,
                              .shown_by = GetActiveSnapshot()},
                             start, visit);
    std::ranges::sort(rows, [&](auto &left, auto &right) { return is_older(left, right); });
    return rows;
}

Vector<KeyedRows::Found> KeyedRows::find_at(const Place &place, IndexKey key) const {
    Relation relation = table_open(place.partition, NoLock);
    TupleTableSlot *slot = table_slot_create(relation, nullptr);
    Vector<Found> rows;
    if (ItemPointerData position = place.position;
        table_tuple_fetch_row_version(relation, &position, GetActiveSnapshot(), slot))
        rows.push_back(read_found(table_->partition(place.partition), relation, slot));
    ExecDropSingleTupleTableSlot(slot);
    table_close(relation, NoLock);
    if (rows.empty())
        return rows;

    // A trigger can have changed the key.
    for (const Input &input : inputs_)
        set_input(input.number, rows[0].row[input.number]);
    return table_->rules().same(keys_->key_of(scratch_row_), key) ? rows : Vector<Found>();
}

NullableDatum KeyedRows::result_for(const Row &row, Returning returning) const {
    if (returning == Returning::row)
        return {
            HeapTupleGetDatum(heap_form_tuple(description_, row.values.data(), row.nulls.data())),
            false};
    const int id = identity_.id - 1;
    const int length = TupleDescAttr(description_, id)->attlen;
    const Datum value = row.values[id];
    return {length == sizeof(int64)   ? value
            : length == sizeof(int32) ? Int64GetDatum(DatumGetInt32(value))
                                      : Int64GetDatum(DatumGetInt16(value)),
            row.nulls[id]};
}

} // namespace advisory_ingest::keyed_rows
