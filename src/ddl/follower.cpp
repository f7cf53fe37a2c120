// The one event trigger function. It hands each command to those whom it may concern.
//
// Most commands are about tables that the extension has nothing to do with. So each part looks at
// the command first, then at the catalogs, and locks nothing unless it finds something of ours.
#include "ddl/default_ledgers.h"
#include "ddl/self_protection.h"
#include "guard/guard_ddl.h"
#include "stream/target_ddl.h"

namespace advisory_ingest {

namespace {

void before_command(Node *command) {
    drop_defaults_before(command);
    stream::before_command(command);
    guard::before_command(command);
}

void after_command(Node *command) {
    refuse_overloads(command);
    refuse_forged_definition(command);
    guard::after_command(command);
    stream::after_command(command);
    keep_triggers_firing(command);
}

void after_drops() {
    const Vector<DroppedObject> dropped = dropped_objects();
    guard::after_drops(dropped);
    stream::after_drops(dropped);
}

} // namespace

SQL_FUNCTION(follow_ddl) {
    if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function \"follow_ddl\" was not called as an event trigger"));
    const auto &trigger = *reinterpret_cast<const EventTriggerData *>(fcinfo->context);
    const std::string_view event = trigger.event;
    if (event == "ddl_command_start")
        before_command(trigger.parsetree);
    else if (event == "ddl_command_end")
        after_command(trigger.parsetree);
    else if (event == "sql_drop")
        after_drops();
    PG_RETURN_VOID();
}

} // namespace advisory_ingest
