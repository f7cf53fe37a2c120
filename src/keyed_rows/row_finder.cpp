#include "keyed_rows/row_finder.h"

#include "catalog/guard_definition.h"
#include "catalog/indexes.h"
#include "server/list.h"
#include "server/rights.h"

namespace advisory_ingest::keyed_rows {

namespace {

// The columns that the expressions read, in order, other than those already listed.
void add_columns_of(List *expressions, Vector<AttrNumber> &columns) {
    const List *variables = pull_var_clause(reinterpret_cast<Node *>(expressions), 0);
    for (const ListCell &cell : cells(variables)) {
        const AttrNumber number = lfirst_node(Var, &cell)->varattno;
        if (number <= 0)
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("get-or-create needs an index on columns, not on the whole row"));
        if (std::ranges::count(columns, number) == 0)
            columns.push_back(number);
    }
}

Expression *foreseeable_default(Relation table, AttrNumber number) {
    const auto *column = TupleDescAttr(RelationGetDescr(table), number - 1);
    watch_domain(column->atttypid);
    Node *value = build_column_default(table, number);
    if (value == nullptr)
        value = reinterpret_cast<Node *>(
            makeNullConst(column->atttypid, column->atttypmod, column->attcollation));
    return contain_volatile_functions(value) ? nullptr : create<Expression>(value);
}

// jsonb_populate_record(a row of nulls, $1). With a null for the row, it would try each absent
// field against the NOT NULL of its domain.
Expression *make_object_to_row(TupleDesc description) {
    const Row nulls = Row::of_nulls(description);
    const Datum row =
        HeapTupleGetDatum(heap_form_tuple(description, nulls.values.data(), nulls.nulls.data()));
    List *arguments =
        lappend(NIL, makeConst(description->tdtypeid, -1, InvalidOid, -1, row, false, false));
    return create<Expression>(
        reinterpret_cast<Node *>(makeFuncExpr(F_JSONB_POPULATE_RECORD, description->tdtypeid,
                                              lappend(arguments, Expression::input(JSONBOID)),
                                              InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL)));
}

AttrNumber column_named(TupleDesc description, std::string_view name) {
    for (int i = 0; i < description->natts; i++)
        if (const auto *column = TupleDescAttr(description, i);
            !column->attisdropped && name == NameStr(column->attname))
            return column->attnum;
    return InvalidAttrNumber;
}

} // namespace

// The index is looked up again by its name, which stays when promote() replaces it while we wait
// for the table's lock.
RowFinder &RowFinder::open(Oid table, Oid index) {
    if (OidIsValid(index)) {
        const char *name = get_rel_name(index);
        LockRelationOid(table, AccessShareLock);
        if (name != nullptr && get_rel_name(index) == nullptr)
            if (const Oid successor = find_index(table, name); OidIsValid(successor))
                index = successor;
    }
    return cached<RowFinder>(OidIsValid(index) ? index : table, [&](Dependencies &dependencies) {
        return create<RowFinder>(dependencies, table, index);
    });
}

RowFinder::RowFinder(Dependencies &dependencies, Oid table, Oid named_index) {
    dependencies.add(table, AccessShareLock);
    Relation relation = table_open(table, NoLock);
    const char kind = relation->rd_rel->relkind;
    if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not a table", RelationGetRelationName(relation)));
    if (is_hypertable(table))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("get-or-create cannot look into the chunks of hypertable \"%s\"",
                       RelationGetRelationName(relation)));
    description_ = CreateTupleDescCopy(RelationGetDescr(relation));
    identity_ = RowIdentity::of(relation);
    table_ = create<KeyedTable>(dependencies, table,
                                OidIsValid(named_index) ? named_index
                                                        : choose_index(relation, identity_));
    const PartitionList list = table_->partitions();

    Relation index_relation = index_open(list.index, AccessShareLock);
    const FormData_pg_index &index = *index_relation->rd_index;
    if (!list.guard && !(index.indisunique && index.indimmediate))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("index \"%s\" does not keep its keys unique", table_->subject().name),
                errdetail("It must have a guard, or be unique and not deferrable."));
    const bool nulls_distinct =
        list.guard ? list.guard->nulls_distinct : !index.indnullsnotdistinct;
    writer_ = create<RowWriter>(relation, index_relation, identity_.id);
    read_index(relation, index_relation, nulls_distinct);
    // Or the call would deadlock with REINDEX TABLE when it comes to write.
    index_close(index_relation, AccessShareLock);
    table_close(relation, NoLock);

    object_to_row_ = make_object_to_row(description_);
    scratch_row_ = MakeSingleTupleTableSlot(description_, &TTSOpsVirtual);
}

void RowFinder::read_index(Relation table, Relation index, bool nulls_distinct) {
    const KeyExpressions expressions =
        KeyExpressions::as_defined(index, table).before_storing(table);
    keys_ = create<KeyMaker>(expressions.planned(), nulls_distinct);

    add_columns_of(expressions.columns, key_columns_);
    if (key_columns_.empty())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("get-or-create needs an index on columns, not on a constant"));
    Vector<ColumnType> types;
    Vector<AttrNumber> inputs;
    for (const AttrNumber number : key_columns_) {
        const auto *column = TupleDescAttr(description_, number - 1);
        types.push_back({column->atttypid, column->atttypmod});
        inputs.push_back(number);
    }
    key_reader_ = create<KeyReader>(std::span<const ColumnType>(types));

    add_columns_of(expressions.predicate, inputs);
    for (const AttrNumber number : inputs)
        inputs_.push_back({number, foreseeable_default(table, number)});
}

WantedRow RowFinder::read_key(const Argument &key) const {
    const std::span<Datum> parts = allocate<Datum>(key_columns_.size());
    key.for_each([&](size_t index) { key_reader_->read(key, index, parts); });

    WantedRow wanted{Row::of_nulls(description_)};
    for (size_t i = 0; i < parts.size(); i++) {
        wanted.row.values[key_columns_[i] - 1] = parts[i];
        wanted.row.nulls[key_columns_[i] - 1] = false;
        wanted.given = bms_add_member(wanted.given, key_columns_[i]);
    }
    compute_key(wanted, key.position(0));
    return wanted;
}

WantedRow RowFinder::read_object(JsonbValue &object, const Position &position) const {
    if (object.type == jbvNull)
        position.raise_null();
    if (object.type != jbvBinary || !JsonContainerIsObject(object.val.binary.data))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("%s must be a JSON object", position.describe()));

    WantedRow wanted{Row::of_nulls(description_)};
    JsonbIterator *fields = JsonbIteratorInit(object.val.binary.data);
    JsonbValue field;
    while (const JsonbIteratorToken token = JsonbIteratorNext(&fields, &field, true)) {
        if (token != WJB_KEY)
            continue;
        const auto [length, name] = field.val.string;
        const AttrNumber number = column_named(description_, std::string_view(name, length));
        if (number == InvalidAttrNumber)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                    errmsg("column \"%.*s\" of relation \"%s\" does not exist", length, name,
                           get_rel_name(table_->table())));
        wanted.given = bms_add_member(wanted.given, number);
    }

    HeapTupleData tuple{};
    tuple.t_data = DatumGetHeapTupleHeader(
        object_to_row_->evaluate(JsonbPGetDatum(JsonbValueToJsonb(&object))).value);
    tuple.t_len = HeapTupleHeaderGetDatumLength(tuple.t_data);
    heap_deform_tuple(&tuple, description_, wanted.row.values.data(), wanted.row.nulls.data());
    compute_key(wanted, position);
    return wanted;
}

void RowFinder::compute_key(WantedRow &wanted, const Position &position) const {
    ExecClearTuple(scratch_row_);
    std::ranges::copy(wanted.row.values, scratch_row_->tts_values);
    std::ranges::copy(wanted.row.nulls, scratch_row_->tts_isnull);
    for (const auto [number, default_value] : inputs_) {
        if (bms_is_member(number, wanted.given))
            continue;
        if (default_value == nullptr)
            ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                    errmsg("%s has no value for column \"%s\"", position.describe(),
                           NameStr(TupleDescAttr(description_, number - 1)->attname)),
                    errdetail("Index \"%s\" depends on it, and its default is volatile.",
                              table_->subject().name));
        const NullableDatum value = default_value->evaluate();
        scratch_row_->tts_values[number - 1] = value.value;
        scratch_row_->tts_isnull[number - 1] = value.isnull;
    }
    ExecStoreVirtualTuple(scratch_row_);

    wanted.key = keys_->key_of(scratch_row_);
    if (!wanted.key.empty())
        return;
    if (!keys_->passes_predicate(scratch_row_))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("%s is outside the predicate of index \"%s\"", position.describe(),
                       table_->subject().name));
    ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
            errmsg("the key of %s is missing or has a null", position.describe()));
}

void RowFinder::require_select(Returning returning) const {
    Vector<AttrNumber> columns;
    columns.push_back(returning == Returning::row ? AttrNumber{InvalidAttrNumber} : identity_.id);
    for (const Input &input : inputs_)
        columns.push_back(input.number);
    require_schema_usage(table_->table());
    if (!may_select(table_->table(), columns))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table_->table()));
}

// The order of remove_duplicates: by identity with nulls last, then by place.
bool RowFinder::is_older(const Found &left, const Found &right) const {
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
    return left.partition != right.partition
               ? left.partition < right.partition
               : ItemPointerCompare(const_cast<ItemPointer>(&left.position),
                                    const_cast<ItemPointer>(&right.position)) < 0;
}

Vector<RowFinder::Found> RowFinder::find(IndexKey key) const {
    Vector<Found> rows;
    const auto start = [&] {
        table_->require_usable_in_snapshot();
        rows.clear();
    };
    const auto visit = [&](const Partition &partition, Relation relation, TupleTableSlot *version) {
        ItemPointerData position = version->tts_tid;
        // Unlike a bare visibility test, this counts as a read under SERIALIZABLE.
        if (!table_tuple_fetch_row_version(relation, &position, GetActiveSnapshot(), version))
            return true;
        HeapTuple tuple = ExecCopySlotHeapTuple(version);
        TupleDesc layout = RelationGetDescr(relation);
        if (partition.table != table_->table()) {
            // The row's toasted values are read later.
            LockRelationOid(partition.table, AccessShareLock);
            if (TupleConversionMap *map = convert_tuples_by_name(layout, description_)) {
                tuple = execute_attr_map_tuple(tuple, map);
                layout = description_;
            }
        }
        const Row row = Row::of_nulls(description_);
        heap_deform_tuple(tuple, layout, row.values.data(), row.nulls.data());
        rows.push_back({row, partition.table, position, partition.is_detaching});
        return true;
    };
    table_->for_each_version({.key = key, .is_likely_present = !last_key_was_new}, start, visit);
    std::ranges::sort(rows, [&](auto &left, auto &right) { return is_older(left, right); });
    return rows;
}

NullableDatum RowFinder::result_for(const Row &row, Returning returning) const {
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
