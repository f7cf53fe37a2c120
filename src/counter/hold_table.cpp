#include "counter/hold_table.h"

#include "server/catalog.h"
#include "server/table_scan.h"

namespace advisory_ingest {

HoldTable::HoldTable(const Counter &counter, LOCKMODE mode, const Snapshot &latest)
    : DirectTable(counter, counter.lock_holds(mode), mode, latest) {}

Hold HoldTable::current_hold() const {
    return {current_version(), DatumGetInt64(field(amount_column)),
            DatumGetInt64(field(asked_column))};
}

HoldTable::Filter HoldTable::due_by(Datum product, TimestampTz time) const {
    return rows_of(product).second(BTLessEqualStrategyNumber, F_TIMESTAMPTZ_LE,
                                   TimestampTzGetDatum(time));
}

Total HoldTable::expired_units(Datum product, Snapshot snapshot) {
    Total units = 0;
    scan(due_by(product, GetCurrentTimestamp()), snapshot, [&] {
        units += current_hold().amount;
        return true;
    });
    return units;
}

Total HoldTable::possible_units(Datum product) {
    Total units = 0;
    scan_possible(rows_of(product), [&](bool) { units += current_hold().amount; });
    return units;
}

std::optional<Hold> HoldTable::find(Key key, TimestampTz deadline) {
    const KeyColumn &request = counter_.request;
    std::optional<Hold> found;
    scan_latest(rows_of(key[0]).second(BTEqualStrategyNumber, F_TIMESTAMPTZ_EQ,
                                       TimestampTzGetDatum(deadline)),
                [&] {
                    const Hold hold = current_hold();
                    if (!slot_->tts_isnull[request_column - 1] &&
                        request.equal(request.untoasted(field(request_column)), key[1]))
                        found = hold;
                    return !found;
                });
    return found;
}

void HoldTable::visit_due(Datum product, TimestampTz time, FunctionRef<bool(const Hold &)> visit) {
    Filter filter = due_by(product, time);
    filter.direction = BackwardScanDirection;
    scan_latest(filter, [&] { return visit(current_hold()); });
}

void HoldTable::insert(Key key, TimestampTz deadline, int64 amount, int64 asked) {
    std::array values{
        key[0], TimestampTzGetDatum(deadline), Int64GetDatum(pg_prng_int64(&pg_global_prng_state)),
        key[1], Int64GetDatum(amount),         Int64GetDatum(asked)};
    insert_row(values);
}

std::optional<int64> count_open_holds(const LedgerDefinition &counter) {
    const Oid id = counter.held;
    if (!OidIsValid(id) || owner_of(id) != owner_of(counter.pages))
        return 0;
    if (!ConditionalLockRelationOid(id, AccessShareLock))
        return std::nullopt;
    std::optional<int64> count;
    if (Relation table = try_relation_open(id, NoLock)) {
        constexpr AttrNumber deadline_column = 2;
        if (table->rd_rel->relkind == RELKIND_RELATION && RelationIsPermanent(table) &&
            get_atttype(id, deadline_column) == TIMESTAMPTZOID) {
            int64 open = 0;
            scan_latest_rows(table, [&](TupleTableSlot *row) {
                bool is_null = false;
                const Datum deadline = slot_getattr(row, deadline_column, &is_null);
                if (!is_null && DatumGetTimestampTz(deadline) > GetCurrentStatementStartTimestamp())
                    open++;
                return false;
            });
            count = open;
        }
        relation_close(table, NoLock);
    }
    UnlockRelationOid(id, AccessShareLock);
    return count;
}

} // namespace advisory_ingest
