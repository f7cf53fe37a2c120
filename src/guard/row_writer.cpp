#include "guard/row_writer.h"

#include "server/scopes.h"

namespace advisory_ingest::guard {

namespace {

// Callers choose the sets of columns, so there could be any number of them.
constexpr size_t max_kept_plans = 64;

// Only the key's own index is an arbiter, so that other violations are still raised.
const char *on_conflict_clause(Relation index) {
    if (!index->rd_index->indisunique)
        return "";
    const char *clause = nullptr;
    // Makes the server qualify every name that it writes.
    with_fixed_search_path([&] {
        clause =
            psprintf(" ON CONFLICT (%s)", pg_get_indexdef_columns(RelationGetRelid(index), false));
        if (List *predicate = RelationGetIndexPredicate(index))
            clause = psprintf(
                "%s WHERE %s", clause,
                deparse_expression(reinterpret_cast<Node *>(make_ands_explicit(predicate)),
                                   deparse_context_for("target", index->rd_index->indrelid), false,
                                   false));
    });
    return psprintf("%s DO NOTHING", clause);
}

} // namespace

Row Row::of_nulls(TupleDesc description) {
    const Row row{allocate_zeroed<Datum>(description->natts), allocate<bool>(description->natts)};
    std::ranges::fill(row.nulls, true);
    return row;
}

const char *result_expression(TupleDesc description, AttrNumber id, Returning returning) {
    if (returning == Returning::row)
        return psprintf("ROW(target.*)::%s", format_type_be_qualified(description->tdtypeid));
    return psprintf("%s::pg_catalog.int8",
                    quote_identifier(NameStr(TupleDescAttr(description, id - 1)->attname)));
}

std::optional<NullableDatum> statement_result() {
    if (SPI_processed == 0)
        return std::nullopt;
    const std::optional<Datum> field = result_field(0, 0);
    const auto *type = TupleDescAttr(SPI_tuptable->tupdesc, 0);
    return NullableDatum{field ? datumCopy(*field, type->attbyval, type->attlen) : 0, !field};
}

RowWriter::RowWriter(Relation table, Relation index, AttrNumber id)
    : description_(CreateTupleDescCopy(RelationGetDescr(table))),
      table_(qualified_name(RelationGetRelid(table))), on_conflict_(on_conflict_clause(index)),
      id_(id) {}

Statement *RowWriter::make_statement(const Bitmapset *columns, Returning returning) const {
    const auto column = [&](int number) { return TupleDescAttr(description_, number - 1); };
    StringInfoData names;
    StringInfoData values;
    initStringInfo(&names);
    initStringInfo(&values);
    Vector<Oid> types;
    for (int number = -1; (number = bms_next_member(columns, number)) >= 0;) {
        const char *comma = types.empty() ? "" : ", ";
        types.push_back(column(number)->atttypid);
        appendStringInfo(&names, "%s%s", comma, quote_identifier(NameStr(column(number)->attname)));
        appendStringInfo(&values, "%s$%zu", comma, types.size());
    }
    const char *source =
        types.empty() ? "DEFAULT VALUES" : psprintf("(%s) VALUES (%s)", names.data, values.data);
    return Statement::make(psprintf("INSERT INTO %s AS target %s%s RETURNING %s", table_, source,
                                    on_conflict_, result_expression(description_, id_, returning)),
                           types);
}

Statement *RowWriter::statement_for(const Bitmapset *columns, Returning returning) {
    for (const Plan &plan : plans_)
        if (plan.returning == returning && bms_equal(plan.columns, columns))
            return plan.statement;
    if (plans_.size() == max_kept_plans)
        return make_statement(columns, returning);
    in_context(context_, [&] {
        plans_.push_back({bms_copy(columns), returning, make_statement(columns, returning)});
    });
    return plans_.back().statement;
}

std::optional<NullableDatum> RowWriter::insert(const WantedRow &wanted, Returning returning) {
    Vector<Datum> values;
    Vector<bool> nulls;
    for (int number = -1; (number = bms_next_member(wanted.given, number)) >= 0;) {
        values.push_back(wanted.row.values[number - 1]);
        nulls.push_back(wanted.row.nulls[number - 1]);
    }

    std::optional<NullableDatum> result;
    with_spi([&] {
        statement_for(wanted.given, returning)->run(values, {.nulls = nulls});
        result = statement_result();
    });
    return result;
}

} // namespace advisory_ingest::guard
