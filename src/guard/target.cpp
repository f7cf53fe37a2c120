#include "guard/target.h"

#include "guard/definition.h"
#include "server/list.h"
#include "server/rights.h"

namespace advisory_ingest::guard {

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

int64 integer_value(Datum value, size_t length) {
    return length == sizeof(int16)   ? DatumGetInt16(value)
           : length == sizeof(int32) ? DatumGetInt32(value)
                                     : DatumGetInt64(value);
}

bool has_virtual_columns(TupleDesc description) {
    for (int i = 0; i < description->natts; i++)
        if (const char kind = TupleDescAttr(description, i)->attgenerated;
            kind != '\0' && kind != ATTRIBUTE_GENERATED_STORED)
            return true;
    return false;
}

AttrNumber column_named(TupleDesc description, std::string_view name) {
    for (int i = 0; i < description->natts; i++)
        if (const auto *column = TupleDescAttr(description, i);
            !column->attisdropped && name == NameStr(column->attname))
            return column->attnum;
    return InvalidAttrNumber;
}

} // namespace

// An index is known by its name, which stays when promote() or REINDEX replaces it while we wait
// for the table's lock.
Target &Target::open(Oid table, const char *index) {
    Oid found = InvalidOid;
    if (index != nullptr) {
        LockRelationOid(table, AccessShareLock);
        found = find_index(table, index);
        if (!OidIsValid(found))
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                    errmsg("index \"%s\" does not exist", index));
    }
    return cached<Target>(index != nullptr ? found : table, [&](Dependencies &dependencies) {
        return create<Target>(dependencies, table, NamedIndex{found, index});
    });
}

Target::Target(Dependencies &dependencies, Oid table, NamedIndex named) {
    dependencies.add(table, AccessShareLock);
    Relation relation = table_open(table, NoLock);
    const char kind = relation->rd_rel->relkind;
    if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("\"%s\" is not a table", RelationGetRelationName(relation)));
    description_ = CreateTupleDescCopy(RelationGetDescr(relation));
    has_virtual_columns_ = has_virtual_columns(RelationGetDescr(relation));
    identity_ = RowIdentity::of(relation);
    if (!OidIsValid(named.oid))
        named = choose_index(relation, identity_);
    const auto [index, name] = named;

    Relation index_relation = index_open(index, AccessShareLock);

    const std::optional<Definition> guard = guard_on(table, name);
    const bool is_unique =
        index_relation->rd_index->indisunique && index_relation->rd_index->indimmediate;
    if (!named.was_complete() || !(guard || is_unique))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("index \"%s\" does not keep its keys unique", name),
                errdetail("It must be valid, and have a guard or be unique and not deferrable."));
    table_ = create<KeyedTable>(dependencies, table, index, name);
    writer_ = create<RowWriter>(relation, index_relation, identity_.id);
    read_index(relation, index_relation,
               guard ? guard->nulls_distinct : !index_relation->rd_index->indnullsnotdistinct);
    index_close(index_relation, NoLock);
    table_close(relation, NoLock);

    const auto fetch = [&](Returning returning) {
        return Statement::make(
            psprintf("SELECT %s FROM %s AS target WHERE tableoid OPERATOR(pg_catalog.=) $1"
                     " AND ctid OPERATOR(pg_catalog.=) $2",
                     result_expression(description_, identity_.id, returning),
                     qualified_name(table)),
            {OIDOID, TIDOID});
    };
    fetch_row_ = fetch(Returning::row);
    if (identity_.id != InvalidAttrNumber)
        fetch_id_ = fetch(Returning::id);
    object_to_row_ = make_object_to_row(description_);
    scratch_row_ = MakeSingleTupleTableSlot(description_, &TTSOpsVirtual);
}

void Target::read_index(Relation table, Relation index, bool nulls_distinct) {
    const KeyExpressions expressions = KeyExpressions::of(index, table, table);
    keys_ = create<KeyMaker>(expressions, nulls_distinct);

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

WantedRow Target::read_key(const Argument &key) const {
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

WantedRow Target::read_object(JsonbValue &object, const Position &position) const {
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

void Target::compute_key(WantedRow &wanted, const Position &position) const {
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

void Target::require_select(Returning returning) const {
    Vector<AttrNumber> columns;
    columns.push_back(returning == Returning::row ? AttrNumber{InvalidAttrNumber} : identity_.id);
    for (const Input &input : inputs_)
        columns.push_back(input.number);
    if (!may_select(table_->table(), columns))
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table_->table()));
}

// The order of remove_duplicates: by identity with nulls last, then by place.
bool Target::is_older(const Found &left, const Found &right) const {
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
    return left.leaf != right.leaf
               ? left.leaf < right.leaf
               : ItemPointerCompare(const_cast<ItemPointer>(&left.position),
                                    const_cast<ItemPointer>(&right.position)) < 0;
}

std::optional<Target::Found> Target::find(IndexKey key) const {
    const KeyedTable::Search search = table_->search(key);
    search.table->require_usable_in_snapshot();
    std::optional<Found> oldest;
    search.for_each_version(!last_key_was_new, [&](Leaf &leaf, Relation relation,
                                                   TupleTableSlot *version) {
        ItemPointerData position = version->tts_tid;
        // Unlike a bare visibility test, this counts as a read under SERIALIZABLE.
        if (!table_tuple_fetch_row_version(relation, &position, GetActiveSnapshot(), version))
            return true;
        HeapTuple tuple = ExecCopySlotHeapTuple(version);
        const Found found{Row::of_nulls(description_), RelationGetRelid(relation), position};
        const std::span<const AttrNumber> columns = leaf.columns_for(description_);
        for (int i = 0; i < description_->natts; i++)
            if (const AttrNumber number = columns[i]; number != InvalidAttrNumber)
                found.row.values[i] =
                    heap_getattr(tuple, number, RelationGetDescr(relation), &found.row.nulls[i]);
        if (!oldest || is_older(found, *oldest))
            oldest = found;
        return true;
    });
    return oldest;
}

std::optional<NullableDatum> Target::result_for(const Found &found, Returning returning) const {
    if (has_virtual_columns_ ||
        check_enable_rls(table_->table(), InvalidOid, false) == RLS_ENABLED) {
        std::optional<NullableDatum> result;
        const std::array place{ObjectIdGetDatum(found.leaf), PointerGetDatum(&found.position)};
        with_spi([&] {
            (returning == Returning::id ? fetch_id_ : fetch_row_)
                ->run(place, {.snapshot = GetActiveSnapshot(), .read_only = true});
            result = statement_result();
        });
        return result;
    }

    const auto [values, nulls] = found.row;
    if (returning == Returning::row)
        return NullableDatum{
            HeapTupleGetDatum(heap_form_tuple(description_, values.data(), nulls.data())), false};
    const int id = identity_.id - 1;
    return NullableDatum{nulls[id] ? 0
                                   : Int64GetDatum(integer_value(
                                         values[id], TupleDescAttr(description_, id)->attlen)),
                         nulls[id]};
}

} // namespace advisory_ingest::guard
