#include "server/insertion.h"

namespace advisory_ingest {

namespace {

// Callers choose the sets of columns, so there could be any number of them.
constexpr size_t max_kept_plans = 64;

constexpr const char *input_name = "input_rows";

// Spares a batch of large values a copy of itself. Only for types that can be toasted: the
// functions of others would take the reference for the value.
Datum by_reference_if_large(Datum value, MemoryContext context) {
    const varatt_indirect reference{reinterpret_cast<varlena *>(DatumGetPointer(value))};
    if (VARSIZE_ANY(reference.pointer) <= TOAST_TUPLE_THRESHOLD)
        return value;
    auto *pointer = static_cast<varlena *>(MemoryContextAlloc(context, INDIRECT_POINTER_SIZE));
    SET_VARTAG_EXTERNAL(pointer, VARTAG_INDIRECT);
    memcpy(VARDATA_EXTERNAL(pointer), &reference, sizeof reference);
    return PointerGetDatum(pointer);
}

} // namespace

InsertPlan InsertPlans::make_plan(const InsertForm &form) const {
    Vector<int> used;
    Vector<Oid> types;
    TupleDesc input = CreateTemplateTupleDesc(bms_num_members(form.columns));
    for (int column = -1; (column = bms_next_member(form.columns, column)) >= 0;) {
        const auto [name, type] = columns_[column];
        used.push_back(column);
        TupleDescInitEntry(input, static_cast<AttrNumber>(used.size()), name, type, -1, 0);
        if (form.is_single)
            types.push_back(type);
    }

    int parameter = 0;
    const char *names =
        comma_list(used, [&](int column) { return quote_identifier(columns_[column].name); });
    const char *source =
        used.empty() ? "DEFAULT VALUES"
        : form.is_single
            ? psprintf("(%s) VALUES (%s)", names,
                       comma_list(used, [&](int) { return psprintf("$%d", ++parameter); }))
            : psprintf("(%s) SELECT * FROM %s", names, input_name);
    return {{bms_copy(form.columns), form.is_single, form.ending},
            used,
            input,
            Statement::make(psprintf("INSERT INTO %s AS target %s%s", qualified_name(table_),
                                     source, form.ending),
                            types)};
}

InsertPlan InsertPlans::plan_for(const InsertForm &form) {
    Assert(form.is_single || !bms_is_empty(form.columns));
    for (const InsertPlan &plan : plans_)
        if (plan.form.is_single == form.is_single && bms_equal(plan.form.columns, form.columns) &&
            strcmp(plan.form.ending, form.ending) == 0)
            return plan;
    if (plans_.size() == max_kept_plans)
        return make_plan(form);
    in_context(context_, [&] { plans_.push_back(make_plan(form)); });
    return plans_.back();
}

Insertion::Insertion(const InsertPlan &plan, int max_kilobytes)
    : plan_(plan), values_(allocate<Datum>(plan.columns.size())),
      nulls_(allocate<bool>(plan.columns.size())) {
    if (!plan.form.is_single)
        rows_ = tuplestore_begin_heap(false, false, max_kilobytes);
}

void Insertion::store_row() {
    for (int i = 0; i < plan_.input->natts; i++)
        if (!nulls_[i] && TupleDescAttr(plan_.input, i)->attstorage != TYPSTORAGE_PLAIN)
            values_[i] = by_reference_if_large(values_[i], context_);
    tuplestore_putvalues(rows_, plan_.input, values_.data(), nulls_.data());
}

void Insertion::run_into(DestReceiver &receiver) {
    if (plan_.form.is_single) {
        plan_.statement->run_into(receiver, values_, nulls_);
        return;
    }
    EphemeralNamedRelationData input{{pstrdup(input_name), InvalidOid, plan_.input,
                                      ENR_NAMED_TUPLESTORE,
                                      static_cast<double>(tuplestore_tuple_count(rows_))},
                                     rows_};
    // It leaves SPI's own context current.
    in_context(CurrentMemoryContext, [&] { SPI_register_relation(&input); });
    plan_.statement->run_into(receiver, {}, {});
    tuplestore_end(rows_);
}

} // namespace advisory_ingest
