#include "keys/index_key.h"

#include "server/cache.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

// A type's hash function goes with its default equality only. A column without one is left out of
// the hash, so that more keys share a lock.
std::optional<KeyColumn> hashing_for(Relation index, int column, Oid equality) {
    Oid type = index->rd_opcintype[column];
    if (get_typtype(type) == TYPTYPE_PSEUDO)
        type = getBaseType(TupleDescAttr(RelationGetDescr(index), column)->atttypid);
    const TypeCacheEntry *entry = lookup_type_cache(type, TYPECACHE_EQ_OPR | TYPECACHE_HASH_PROC);
    if (type == RECORDOID || entry->eq_opr != equality || !OidIsValid(entry->hash_proc))
        return std::nullopt;
    return KeyColumn::of(type, index->rd_indcollation[column]);
}

Node *column_of(Relation table, AttrNumber number) {
    const auto *attribute = TupleDescAttr(RelationGetDescr(table), number - 1);
    return reinterpret_cast<Node *>(
        makeVar(1, number, attribute->atttypid, attribute->atttypmod, attribute->attcollation, 0));
}

List *key_columns(Relation index, Relation table, const List *expressions) {
    int next_expression = 0;
    List *columns = NIL;
    for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++) {
        const AttrNumber number = index->rd_index->indkey.values[i];
        columns = lappend(columns, number != InvalidAttrNumber
                                       ? column_of(table, number)
                                       : list_nth(expressions, next_expression++));
    }
    return columns;
}

} // namespace

KeyRules::KeyRules(Relation index)
    : columns_(allocate_zeroed<Column>(IndexRelationGetNumberOfKeyAttributes(index))) {
    for (int i = 0; std::cmp_less(i, columns_.size()); i++) {
        const Oid family = index->rd_opfamily[i];
        const Oid type = index->rd_opcintype[i];
        const Oid equality = get_opfamily_member(family, type, type, BTEqualStrategyNumber);
        Column &column = *new (&columns_[i]) Column{};
        column.collation = index->rd_indcollation[i];
        fmgr_info(get_opfamily_proc(family, type, type, BTORDER_PROC), &column.order);
        fmgr_info(get_opcode(equality), &column.equal);
        column.hashing = hashing_for(index, i, equality);
        watch_function(column.order.fn_oid);
        watch_function(column.equal.fn_oid);
        if (column.hashing && !column.hashing->bytewise)
            watch_function(column.hashing->hash_function->fn_oid);
        column.stored_length = TupleDescAttr(RelationGetDescr(index), i)->attlen;
    }
}

int KeyRules::compare(IndexKey left, IndexKey right) const {
    for (size_t i = 0; i < left.size(); i++) {
        const int order =
            left[i].isnull || right[i].isnull
                ? int{left[i].isnull} - int{right[i].isnull}
                : DatumGetInt32(FunctionCall2Coll(&columns_[i].order, columns_[i].collation,
                                                  left[i].value, right[i].value));
        if (order != 0)
            return order;
    }
    return 0;
}

uint64 KeyRules::hash(IndexKey key, uint64 seed) const {
    for (size_t i = 0; i < key.size(); i++)
        if (const auto &hashing = columns_[i].hashing; hashing && !key[i].isnull)
            seed = hashing->hash(key[i].value, seed);
    return seed;
}

std::optional<KeyShape> KeyRules::shape() const {
    Vector<KeyColumn> hashed;
    for (const Column &column : columns_) {
        // A name lies there as a C string.
        if (!column.hashing || column.hashing->length != column.stored_length)
            return std::nullopt;
        hashed.push_back(*column.hashing);
    }
    return KeyShape{hashed};
}

std::span<ScanKeyData> KeyRules::scan_keys(IndexKey key) const {
    const std::span<ScanKeyData> keys = allocate<ScanKeyData>(key.size());
    for (size_t i = 0; i < key.size(); i++)
        ScanKeyEntryInitializeWithInfo(&keys[i], key[i].isnull ? SK_ISNULL | SK_SEARCHNULL : 0,
                                       static_cast<AttrNumber>(i + 1), BTEqualStrategyNumber,
                                       InvalidOid, columns_[i].collation, &columns_[i].equal,
                                       key[i].value);
    return keys;
}

Node *stored_tree(HeapTuple index_row, AttrNumber column) {
    const auto tree = varying_field(INDEXRELID, index_row, column);
    return tree ? static_cast<Node *>(stringToNode(TextDatumGetCString(*tree))) : nullptr;
}

KeyExpressions KeyExpressions::as_executed(Relation index, Relation table) {
    return {key_columns(index, table, RelationGetIndexExpressions(index)),
            RelationGetIndexPredicate(index)};
}

KeyExpressions KeyExpressions::as_defined(Relation index, Relation table) {
    Node *expressions = stored_tree(index->rd_indextuple, Anum_pg_index_indexprs);
    Node *predicate = stored_tree(index->rd_indextuple, Anum_pg_index_indpred);
    return {key_columns(index, table, reinterpret_cast<List *>(expressions)),
            make_ands_implicit(reinterpret_cast<Expr *>(predicate))};
}

KeyExpressions KeyExpressions::planned() const {
    const auto plan = [](List *list) {
        return reinterpret_cast<List *>(plan_and_watch(reinterpret_cast<Node *>(list)).tree);
    };
    return {plan(columns), plan(predicate), may_differ_from_stored};
}

KeyExpressions KeyExpressions::before_storing(Relation table) const {
    const TupleConstr *constraints = RelationGetDescr(table)->constr;
    if (constraints == nullptr || !constraints->has_generated_stored)
        return *this;
    List *generated = NIL;
    bool calls_users_code = false;
    for (const AttrNumber number : columns_read()) {
        if (number <= 0)
            ereport(
                ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("a key cannot be the whole row of table \"%s\", which has generated columns",
                       RelationGetRelationName(table)));
        if (TupleDescAttr(RelationGetDescr(table), number - 1)->attgenerated == '\0')
            continue;
        const PlannedExpression value = plan_and_watch(build_column_default(table, number));
        generated = lappend(generated, makeTargetEntry(value.tree, number, nullptr, false));
        calls_users_code |= value.uses_users_code;
    }
    return {compat::replace_columns(columns, generated),
            compat::replace_columns(predicate, generated), calls_users_code};
}

Vector<AttrNumber> KeyExpressions::columns_read() const {
    Vector<AttrNumber> numbers;
    const List *variables =
        pull_var_clause(reinterpret_cast<Node *>(list_concat_copy(columns, predicate)), 0);
    for (const Var *column : items<Var>(variables))
        if (!contains(numbers, column->varattno))
            numbers.push_back(column->varattno);
    return numbers;
}

KeyMaker::KeyMaker(const KeyExpressions &expressions, bool nulls_distinct)
    : columns_(allocate<Column>(list_length(expressions.columns))),
      predicate_(ExecInitQual(expressions.predicate, nullptr)), nulls_distinct_(nulls_distinct) {
    for (int i = 0; i < list_length(expressions.columns); i++) {
        auto *expression = static_cast<Node *>(list_nth(expressions.columns, i));
        const AttrNumber number = IsA(expression, Var) ? castNode(Var, expression)->varattno : 0;
        columns_[i] = {number,
                       number > 0 ? nullptr
                                  : ExecInitExpr(reinterpret_cast<Expr *>(expression), nullptr),
                       get_typlen(exprType(expression)) == -1};
    }
    if (predicate_ != nullptr || std::ranges::any_of(columns_, &Column::value))
        context_ = CreateStandaloneExprContext();
}

bool KeyMaker::passes_predicate(TupleTableSlot *row) const {
    if (predicate_ == nullptr)
        return true;
    context_->ecxt_scantuple = row;
    return ExecQualAndReset(predicate_, context_);
}

IndexKey KeyMaker::key_of(TupleTableSlot *row) const {
    // As in the executor, the predicate shields the expressions from rows that they cannot take.
    if (!passes_predicate(row))
        return {};
    if (context_ != nullptr)
        context_->ecxt_scantuple = row;
    const std::span<NullableDatum> key = allocate<NullableDatum>(columns_.size());
    for (size_t i = 0; i < key.size(); i++) {
        key[i].value = columns_[i].value == nullptr
                           ? slot_getattr(row, columns_[i].number, &key[i].isnull)
                           : ExecEvalExpr(columns_[i].value, context_, &key[i].isnull);
        if (key[i].isnull && nulls_distinct_)
            return {};
        if (!key[i].isnull && columns_[i].is_varlena)
            key[i].value = PointerGetDatum(PG_DETOAST_DATUM_PACKED(key[i].value));
    }
    return key;
}

} // namespace advisory_ingest
