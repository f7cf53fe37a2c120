#include "server/insertion.h"

#include "server/catalog.h"
#include "server/neighbours.h"

namespace advisory_ingest {

namespace {

// Callers choose the sets of columns, so there could be any number of them.
constexpr size_t max_kept_plans = 64;

constexpr const char *input_name = "input_rows";

// With progress, each input row has its ordinal, and one more that is not inserted marks the end.
constexpr int32 after_last_row = -1;

// What the functions in the innermost running INSERT work on.
struct Running {
    Progress *progress;
    // Citus runs the SELECT in an executor of its own, which knows no named tuplestore. So there
    // the rows are the result of a function, whose first caller takes them.
    Tuplestorestate *offered_rows;
    TupleDesc description;
} running;

// advisory_ingest.input_rows() AS (c0 type, ...)
const char *input_function(TupleDesc input) {
    return psprintf("advisory_ingest.input_rows() AS (%s)",
                    comma_list(live_columns(input), [](const auto *column) {
                        return psprintf("%s %s", NameStr(column->attname),
                                        format_type_extended(column->atttypid, -1,
                                                             FORMAT_TYPE_TYPEMOD_GIVEN |
                                                                 FORMAT_TYPE_FORCE_QUALIFY));
                    }));
}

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

SQL_FUNCTION(note_input_row) {
    const int32 ordinal = PG_GETARG_INT32(0);
    // Anybody can call this, a trigger too.
    Progress *progress = running.progress;
    if (progress != nullptr && ordinal == after_last_row)
        progress->row.reset();
    else if (progress != nullptr && ordinal >= 0 && std::cmp_less(ordinal, progress->rows))
        progress->row = ordinal;
    PG_RETURN_BOOL(ordinal != after_last_row);
}

// The executor compares the description with the call's, and frees both it and the rows.
SQL_FUNCTION(input_rows) {
    auto *result = reinterpret_cast<ReturnSetInfo *>(fcinfo->resultinfo);
    if (running.offered_rows == nullptr || result == nullptr ||
        (result->allowedModes & SFRM_Materialize_Preferred) == 0)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("input_rows() is only for a stream's own INSERT"));
    result->returnMode = SFRM_Materialize;
    result->setDesc = CreateTupleDescCopy(running.description);
    result->setResult = std::exchange(running.offered_rows, nullptr);
    return 0;
}

InsertPlans::InsertPlans(Oid table, std::span<const Column> columns)
    : table_(table), columns_(columns), is_remote_(is_citus_table(table)),
      is_hypertable_(is_hypertable(table)) {}

InsertPlan InsertPlans::make_plan(const InsertForm &form) const {
    Vector<int> used;
    Vector<Oid> types;
    TupleDesc input =
        CreateTemplateTupleDesc(bms_num_members(form.columns) + (form.has_progress ? 1 : 0));
    for (int column = -1; (column = bms_next_member(form.columns, column)) >= 0;) {
        const Oid type = columns_[column].type;
        used.push_back(column);
        TupleDescInitEntry(input, static_cast<AttrNumber>(used.size()), psprintf("c%d", column),
                           type, -1, 0);
        if (form.is_single)
            types.push_back(type);
    }

    if (form.has_progress)
        TupleDescInitEntry(input, static_cast<AttrNumber>(input->natts), "ordinal", INT4OID, -1, 0);

    int parameter = 0;
    const char *names =
        comma_list(used, [&](int column) { return quote_identifier(columns_[column].name); });
    const char *source =
        used.empty() ? "DEFAULT VALUES"
        : form.is_single
            ? psprintf("(%s) VALUES (%s)", names,
                       comma_list(used, [&](int) { return psprintf("$%d", ++parameter); }))
            : psprintf("(%s) SELECT %s FROM %s%s", names,
                       comma_list(used, [](int column) { return psprintf("c%d", column); }),
                       is_remote_ ? input_function(input) : input_name,
                       form.has_progress ? " WHERE advisory_ingest.note_input_row(ordinal)" : "");
    // Without one Citus copies rows straight into the shards, and their errors lose their SQLSTATE.
    const char *ending = is_remote_ && form.ending[0] == '\0' ? " RETURNING NULL" : form.ending;
    return {{bms_copy(form.columns), form.is_single, form.ending, form.has_progress},
            used,
            input,
            Statement::make(
                psprintf("INSERT INTO %s AS target %s%s", qualified_name(table_), source, ending),
                types),
            is_remote_};
}

InsertPlan InsertPlans::plan_for(const InsertForm &form) {
    Assert(form.is_single || !bms_is_empty(form.columns));
    Assert(!is_remote_ || !(form.is_single || form.has_progress));
    if (is_hypertable_)
        require_active_timescaledb(table_);
    for (const InsertPlan &plan : plans_)
        if (plan.form.is_single == form.is_single && plan.form.has_progress == form.has_progress &&
            bms_equal(plan.form.columns, form.columns) &&
            strcmp(plan.form.ending, form.ending) == 0)
            return plan;
    if (plans_.size() == max_kept_plans)
        return make_plan(form);
    in_context(context_, [&] { plans_.push_back(make_plan(form)); });
    return plans_.back();
}

Insertion::Insertion(const InsertPlan &plan, int max_kilobytes)
    : plan_(plan), values_(allocate<Datum>(plan.input->natts)),
      nulls_(allocate_zeroed<bool>(plan.input->natts)) {
    if (!plan.form.is_single)
        rows_ = tuplestore_begin_heap(false, false, max_kilobytes);
}

void Insertion::store_row() {
    if (plan_.form.has_progress)
        values_.back() = Int32GetDatum(static_cast<int32>(tuplestore_tuple_count(rows_)));
    for (int i = 0; i < plan_.input->natts; i++)
        if (!nulls_[i] && TupleDescAttr(plan_.input, i)->attstorage != TYPSTORAGE_PLAIN)
            values_[i] = by_reference_if_large(values_[i], context_);
    tuplestore_putvalues(rows_, plan_.input, values_.data(), nulls_.data());
}

void Insertion::run_into(DestReceiver &receiver, Progress *progress) {
    if (plan_.form.is_single) {
        plan_.statement->run_into(receiver, values_, nulls_);
        return;
    }
    if (plan_.form.has_progress) {
        *progress = {std::nullopt, static_cast<size_t>(tuplestore_tuple_count(rows_))};
        std::ranges::fill(nulls_.first(plan_.columns.size()), true);
        values_.back() = Int32GetDatum(after_last_row);
        tuplestore_putvalues(rows_, plan_.input, values_.data(), nulls_.data());
    }
    EphemeralNamedRelationData input{{pstrdup(input_name), InvalidOid, plan_.input,
                                      ENR_NAMED_TUPLESTORE,
                                      static_cast<double>(tuplestore_tuple_count(rows_))},
                                     rows_};
    // It leaves SPI's own context current.
    in_context(CurrentMemoryContext, [&] { SPI_register_relation(&input); });
    const Running outer = std::exchange(running, {plan_.form.has_progress ? progress : nullptr,
                                                  plan_.is_remote ? rows_ : nullptr, plan_.input});
    PG_TRY();
    { plan_.statement->run_into(receiver, {}, {}); }
    PG_FINALLY();
    { running = outer; }
    PG_END_TRY();
    if (!plan_.is_remote)
        tuplestore_end(rows_);
}

} // namespace advisory_ingest
