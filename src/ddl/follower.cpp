// The one event trigger function. It hands each command to the features that follow DDL.
//
// Most commands are about tables that the extension has nothing to do with. So each part looks at
// the command first, then at the catalogs, and locks nothing unless it finds something of ours.
#include "ddl/default_ledgers.h"
#include "ddl/self_protection.h"
#include "guard/guard_ddl.h"
#include "stream/target_ddl.h"

namespace advisory_ingest {

SQL_FUNCTION(follow_ddl) {
    if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
        ereport(ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
                errmsg("function \"follow_ddl\" was not called as an event trigger"));
    const auto &trigger = *reinterpret_cast<const EventTriggerData *>(fcinfo->context);
    const std::string_view event = trigger.event;
    Node *command = trigger.parsetree;
    if (event == "ddl_command_start") {
        drop_defaults_before(command);
        stream::before_command(command);
        guard::before_command(command);
    } else if (event == "ddl_command_end") {
        refuse_overloads(command);
        refuse_forged_definition(command);
        guard::after_command(command);
        stream::after_command(command);
        keep_triggers_firing(command);
    } else if (event == "sql_drop") {
        const Vector<DroppedObject> dropped = dropped_objects();
        guard::after_drops(dropped);
        stream::after_drops(dropped);
    }
    PG_RETURN_VOID();
}

} // namespace advisory_ingest
