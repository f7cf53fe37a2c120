// The SQL functions that list a table's duplicated keys.
#include "engine/arguments.h"
#include "guard/duplicated_keys.h"
#include "server/expression.h"
#include "server/result.h"

using namespace advisory_ingest;
using namespace advisory_ingest::guard;

namespace {

IndexedTable index_argument(FunctionCallInfo fcinfo) {
    return IndexedTable(DatumGetObjectId(required_argument(fcinfo, 0, "index")));
}

// What visit(Duplicate) allocates is freed after each key.
template <typename Visit>
void for_each_duplicate(const IndexedTable &table, Visit visit) {
    MemoryContext scratch = create_scratch_context();
    DuplicatedKeys keys(table);
    while (const std::optional<Duplicate> duplicate = keys.next())
        in_scratch(scratch, [&] { visit(*duplicate); });
    keys.close();
    MemoryContextDelete(scratch);
}

HeapTuple row_of(TupleDesc description, IndexKey key) {
    auto [values, nulls] = KeyArrays::of(key);
    return heap_form_tuple(description, values.data(), nulls.data());
}

Node *cast_to_text(Oid type) {
    return coerce_to_target_type(nullptr, Expression::input(type), type, TEXTOID, -1,
                                 COERCION_EXPLICIT, COERCE_EXPLICIT_CAST, -1);
}

bool have_same_types(TupleDesc left, TupleDesc right) {
    bool same = left->natts == right->natts;
    for (int i = 0; same && i < left->natts; i++)
        same = TupleDescAttr(left, i)->atttypid == TupleDescAttr(right, i)->atttypid &&
               TupleDescAttr(left, i)->atttypmod == TupleDescAttr(right, i)->atttypmod;
    return same;
}

} // namespace

SQL_FUNCTION(advisory_ingest_find_duplicates) {
    const ResultRows result(fcinfo);
    const IndexedTable table = index_argument(fcinfo);
    TupleDesc columns = table.key_description();
    const bool is_row = columns->natts > 1;
    if (is_row)
        BlessTupleDesc(columns);
    const Expression as_text(
        cast_to_text(is_row ? RECORDOID : TupleDescAttr(columns, 0)->atttypid));
    for_each_duplicate(table, [&](const Duplicate &duplicate) {
        NullableDatum key = duplicate.key[0];
        if (is_row)
            key = {HeapTupleGetDatum(row_of(columns, duplicate.key)), false};
        if (!key.isnull)
            key = as_text.evaluate(key.value);
        result.add({key.isnull ? Field() : key.value, Int64GetDatum(duplicate.copies)});
    });
    table.close();
    return 0;
}

SQL_FUNCTION(advisory_ingest_duplicated_keys) {
    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    const auto *result = reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo);
    const IndexedTable table = index_argument(fcinfo);
    if (!have_same_types(result->setDesc, table.key_description()))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("the column definition list does not match the key of index \"%s\"",
                       RelationGetRelationName(table.index())));
    for_each_duplicate(table, [&](const Duplicate &duplicate) {
        tuplestore_puttuple(result->setResult, row_of(result->setDesc, duplicate.key));
    });
    table.close();
    return 0;
}
