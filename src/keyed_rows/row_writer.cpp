#include "keyed_rows/row_writer.h"

#include "server/scopes.h"

namespace advisory_ingest::keyed_rows {

namespace {

// By attribute number.
std::span<const InsertPlans::Column> columns_of(Relation table) {
    Vector<InsertPlans::Column> columns;
    columns.push_back({});
    for (int i = 0; i < RelationGetNumberOfAttributes(table); i++) {
        const auto *column = TupleDescAttr(RelationGetDescr(table), i);
        columns.push_back({pstrdup(NameStr(column->attname)), column->atttypid});
    }
    return columns;
}

// Only the key's own index is an arbiter, so that other violations are still raised.
const char *on_conflict_clause(Relation index) {
    if (!index->rd_index->indisunique)
        return "";
    const char *clause = nullptr;
    with_exact_output([&] {
        clause =
            psprintf(" ON CONFLICT (%s)", pg_get_indexdef_columns(RelationGetRelid(index), false));
        if (Node *predicate = stored_tree(index->rd_indextuple, Anum_pg_index_indpred))
            clause =
                psprintf("%s WHERE %s", clause,
                         deparse_expression(
                             predicate, deparse_context_for("target", index->rd_index->indrelid),
                             false, false));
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
    : plans_(RelationGetRelid(table), columns_of(table)), has_rules_(table->rd_rules != nullptr) {
    const char *on_conflict = on_conflict_clause(index);
    const auto ending = [&](Returning returning) {
        return psprintf("%s RETURNING %s", on_conflict,
                        result_expression(RelationGetDescr(table), id, returning));
    };
    return_row_ = ending(Returning::row);
    if (id != InvalidAttrNumber)
        return_id_ = ending(Returning::id);
}

// A rule can read its input in any way, and return any number of rows for one.
bool RowWriter::can_follow(const WantedRow &first, const WantedRow &next) const {
    return !has_rules_ && !bms_is_empty(first.given) && bms_equal(first.given, next.given);
}

} // namespace advisory_ingest::keyed_rows
