#include "stream/inputs.h"

namespace advisory_ingest {

RowSpeller::RowSpeller(const InletRows &rows)
    : rows_(rows), to_json_(allocate<Expression *>(RelationGetNumberOfAttributes(rows.inlet))) {
    for (int column = -1; (column = bms_next_member(rows.columns, column)) >= 0;) {
        Node *value =
            Expression::input(TupleDescAttr(RelationGetDescr(rows.inlet), column)->atttypid);
        to_json_[column] = create<Expression>(
            reinterpret_cast<Node *>(makeFuncExpr(F_TO_JSON, JSONOID, lappend(NIL, value),
                                                  InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL)));
    }
}

const char *RowSpeller::spell(size_t row) const {
    StringInfoData object;
    initStringInfo(&object);
    appendStringInfoChar(&object, '{');
    for (const Cell &cell : rows_.rows[row]) {
        appendStringInfoString(&object, object.len > 1 ? ", " : "");
        escape_json(&object,
                    NameStr(TupleDescAttr(RelationGetDescr(rows_.inlet), cell.column)->attname));
        appendStringInfo(
            &object, ": %s",
            cell.is_null ? "null"
                         : TextDatumGetCString(to_json_[cell.column]->evaluate(cell.value).value));
    }
    appendStringInfoChar(&object, '}');
    return object.data;
}

} // namespace advisory_ingest
