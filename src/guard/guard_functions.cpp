// The functions that a guard's triggers call, and the one that lists guards.
#include "catalog/guard_definition.h"
#include "guard/row_triggers.h"
#include "keys/arguments.h"
#include "server/result.h"

using namespace advisory_ingest;
using namespace advisory_ingest::guard;

namespace {

// Anyone may put these functions in a trigger of their own.
const TriggerData &row_event(FunctionCallInfo fcinfo, TriggerEvent timing) {
    const auto *event = reinterpret_cast<const TriggerData *>(fcinfo->context);
    if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_FOR_ROW(event->tg_event) ||
        (event->tg_event & TRIGGER_EVENT_TIMINGMASK) != timing ||
        TRIGGER_FIRED_BY_DELETE(event->tg_event) || event->tg_trigger->tgnargs < 1)
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function \"%s\" is only for the triggers that guard_unique() creates",
                       get_func_name(fcinfo->flinfo->fn_oid)));
    return *event;
}

} // namespace

SQL_FUNCTION(advisory_ingest_guard_claim) {
    const TriggerData &event = row_event(fcinfo, TRIGGER_EVENT_BEFORE);
    if (!claim_key(event, *fcinfo->flinfo))
        return PointerGetDatum(nullptr);
    return PointerGetDatum(TRIGGER_FIRED_BY_UPDATE(event.tg_event) ? event.tg_newtuple
                                                                   : event.tg_trigtuple);
}

SQL_FUNCTION(advisory_ingest_guard_needs_verdict) {
    PG_RETURN_BOOL(needs_recheck(PG_GETARG_OID(1), bytes_of(PG_GETARG_DATUM(0))));
}

SQL_FUNCTION(advisory_ingest_guard_verdict) {
    recheck_key(row_event(fcinfo, TRIGGER_EVENT_AFTER), *fcinfo->flinfo);
    return PointerGetDatum(nullptr);
}

SQL_FUNCTION(advisory_ingest_guards_of) {
    const ResultRows rows(fcinfo);
    for (const GuardDefinition &guard : guards_of(required_oid(fcinfo, 0, "target")))
        rows.add({text_field(guard.trigger), text_field(guard.index),
                  text_field(guard.on_duplicate()), BoolGetDatum(guard.nulls_distinct)});
    return 0;
}
