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

RowWriter::RowWriter(Relation table, Relation index, AttrNumber id)
    : plans_(RelationGetRelid(table), columns_of(table)), has_rules_(table->rd_rules != nullptr) {
    const char *on_conflict = on_conflict_clause(index);
    return_row_ = psprintf("%s RETURNING ROW(target.*)::%s", on_conflict,
                           format_type_be_qualified(table->rd_rel->reltype));
    if (id != InvalidAttrNumber)
        return_id_ = psprintf("%s RETURNING %s::pg_catalog.int8", on_conflict,
                              quote_identifier(get_attname(RelationGetRelid(table), id, false)));
}

// A rule can read its input in any way, and return any number of rows for one.
bool RowWriter::can_follow(const WantedRow &first, const WantedRow &next) const {
    return !has_rules_ && !bms_is_empty(first.given) && bms_equal(first.given, next.given);
}

} // namespace advisory_ingest::keyed_rows
