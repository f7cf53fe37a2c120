// The SQL functions behind the views and reports on locks, waits and tables.
#include "catalog/inheritance.h"
#include "key_lock/budget.h"
#include "keys/arguments.h"
#include "monitor/cold_updates.h"
#include "monitor/lock_table.h"
#include "monitor/statement_snapshot.h"
#include "monitor/wait_profile.h"
#include "server/result.h"
#include "server/row_security.h"

using namespace advisory_ingest;

namespace {

// As an integer[] or an oid[].
template <typename T>
Datum as_array(const Vector<T> &numbers, Oid type) {
    const Vector<Datum> values = mapped(numbers, [](T number) { return Int32GetDatum(number); });
    return PointerGetDatum(construct_array(values.data(), static_cast<int>(values.size()), type,
                                           sizeof(T), true, TYPALIGN_INT));
}

// For a lock that is neither the extension's nor on a relation.
const char *describe_tag(const LOCKTAG &tag) {
    const bool is_ours = tag.locktag_field1 == MyDatabaseId || tag.locktag_field1 == InvalidOid;
    if (tag.locktag_type == LOCKTAG_OBJECT && is_ours) {
        const ObjectAddress object{tag.locktag_field2, tag.locktag_field3, tag.locktag_field4};
        if (const char *description = getObjectDescription(&object, true))
            return description;
    }
    // With its number as pg_advisory_lock() got it: one bigint, or two integers.
    if (const std::optional<LockId> lock = LockId::of_tag(tag)) {
        if (tag.locktag_field4 == 1)
            return psprintf("advisory lock " INT64_FORMAT, static_cast<int64>(lock->number()));
        if (tag.locktag_field4 == 2)
            return psprintf("advisory lock (%d, %d)", static_cast<int32>(lock->object),
                            static_cast<int32>(lock->slot));
    }
    StringInfoData text;
    initStringInfo(&text);
    DescribeLockTag(&text, &tag);
    return text.data;
}

int64 microseconds_argument(FunctionCallInfo fcinfo, int number, const char *name) {
    const double seconds = DatumGetFloat8(DirectFunctionCall2(
        interval_part, CStringGetTextDatum("epoch"), required_argument(fcinfo, number, name)));
    if (seconds < 0.001 || seconds > SECS_PER_DAY)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"%s\" must be between 1 millisecond and 1 day", name));
    return static_cast<int64>(seconds * USECS_PER_SEC);
}

Datum rounded_ratio(int64 dividend, int64 divisor, int digits) {
    const Datum ratio =
        DirectFunctionCall2(numeric_div, NumericGetDatum(int64_to_numeric(dividend)),
                            NumericGetDatum(int64_to_numeric(divisor)));
    return DirectFunctionCall2(numeric_round, ratio, Int32GetDatum(digits));
}

} // namespace

SQL_FUNCTION(advisory_ingest_lock_table_usage) {
    const LockTableUsage usage = lock_table_usage();
    const int64 per_permit = budget::locks_per_permit();
    return single_row(fcinfo,
                      {Int64GetDatum(budget::table_capacity()), Int64GetDatum(usage.slots),
                       Int64GetDatum(budget::permit_count() * per_permit),
                       Int64GetDatum((budget::permit_count() - usage.permits) * per_permit)});
}

SQL_FUNCTION(advisory_ingest_lock_requests) {
    const ResultRows rows(fcinfo);
    for (const LockWait &wait : lock_waits()) {
        const LockInstanceData &request = *wait.request;
        const LOCKTAG &tag = request.locktag;
        rows.add({Int32GetDatum(request.pid), as_array(wait.blockers, INT4OID),
                  text_field(LockTagTypeNames[tag.locktag_type]),
                  text_field(GetLockmodeName(tag.locktag_lockmethodid, request.waitLockMode)),
                  request.waitStart != 0 ? Field(TimestampTzGetDatum(request.waitStart)) : Field(),
                  wait.kind ? Field(Int16GetDatum(static_cast<int16>(*wait.kind))) : Field(),
                  as_array(wait.relations, OIDOID), text_field(wait.label),
                  text_field(describe_tag(tag))});
    }
    return 0;
}

SQL_FUNCTION(advisory_ingest_sample_waits) {
    const int64 duration = microseconds_argument(fcinfo, 0, "duration");
    const int64 period = microseconds_argument(fcinfo, 1, "every");
    const ResultRows rows(fcinfo);

    WaitProfile profile;
    without_statement_snapshot(fcinfo, [&] { profile.record(duration, period); });

    for (const WaitProfile::Line *line : profile.lines())
        rows.add({text_field(line->event), text_field(line->object),
                  rounded_ratio(line->samples, profile.samples(), 3),
                  rounded_ratio(line->samples, profile.rounds(), 2), Int64GetDatum(line->samples),
                  text_field(line->query),
                  line->blocker ? Field(Int32GetDatum(*line->blocker)) : Field(),
                  text_field(line->blocker_query)});
    return 0;
}

SQL_FUNCTION(advisory_ingest_cold_updates) {
    const Oid target = PG_GETARG_OID(0);
    const ResultRows rows(fcinfo);
    // The rights on a partitioned table cover its partitions, as they do in a query.
    bool may_read = false;
    bool sees_all_rows = false;
    for (const Oid table : table_and_ancestors(target)) {
        bool is_missing = false;
        if (pg_class_aclcheck_ext(table, GetUserId(), ACL_SELECT, &is_missing) != ACLCHECK_OK)
            continue;
        may_read = true;
        sees_all_rows |= !policies_apply(table);
    }
    if (!may_read)
        aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, qualified_name(target));
    // Like pg_stats, this says nothing of a table whose rows are subject to row security.
    if (!sees_all_rows)
        return 0;

    Relation table = table_open(target, AccessShareLock);
    for (const ColdUpdate &update : sample_cold_updates(table))
        rows.add({BoolGetDatum(update.left_page), as_array(update.changed_columns, INT4OID)});
    table_close(table, AccessShareLock);
    return 0;
}
