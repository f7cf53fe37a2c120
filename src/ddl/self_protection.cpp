#include "ddl/self_protection.h"

#include "catalog/ddl_results.h"
#include "catalog/ledger_definition.h"
#include "server/catalog.h"
#include "server/parse_trees.h"
#include "server/rights.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

// The commands on types and extensions can put objects in a schema that they do not report. A call
// with one argument can be read as a cast, which runs a domain's checks.
constexpr const char *find_overload = R"(
    SELECT pg_describe_object(d.classid, d.objid, 0)
    FROM pg_depend d
    LEFT JOIN pg_proc p ON d.classid = 'pg_proc'::regclass AND p.oid = d.objid
    LEFT JOIN pg_type t ON d.classid = 'pg_type'::regclass AND t.oid = d.objid AND t.typrelid = 0
    JOIN pg_roles r ON r.oid = coalesce(p.proowner, t.typowner) AND NOT r.rolsuper
    WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = 'advisory_ingest'::regnamespace
      AND EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
                  WHERE classid <> 'pg_proc'::regclass OR schema_name = 'advisory_ingest')
      AND EXISTS (SELECT FROM pg_proc
                  WHERE proname = coalesce(p.proname, t.typname) AND pronamespace = d.refobjid)
      AND NOT EXISTS (SELECT FROM pg_depend m JOIN pg_extension e ON e.oid = m.refobjid
                      WHERE m.classid = d.classid AND m.objid = d.objid AND m.deptype = 'e'
                        AND e.extname = 'advisory_ingest'))";

// A restore may disable a guard, to let old duplicates in, but not what reads a registry's rows.
bool must_always_fire(const FormData_pg_trigger &trigger) {
    if (get_func_namespace(trigger.tgfoid) != get_namespace_oid(storage_schema, false))
        return false;
    return strcmp(get_func_name(trigger.tgfoid), "define_from_registry") == 0 ||
           (trigger.tgfoid != LedgerDefinition::marker_function() &&
            trigger.tgenabled == TRIGGER_FIRES_ON_ORIGIN);
}

} // namespace

void refuse_overloads(Node *command) {
    constexpr std::array on_tables{CMDTAG_CREATE_TRIGGER, CMDTAG_ALTER_TABLE,
                                   CMDTAG_ALTER_FOREIGN_TABLE, CMDTAG_ALTER_VIEW,
                                   CMDTAG_ALTER_MATERIALIZED_VIEW};
    if (contains(on_tables, CreateCommandTag(command)))
        return;
    run_on_latest(BOOTSTRAP_SUPERUSERID, find_overload, {}, [] {
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("%s must belong to a superuser",
                       TextDatumGetCString(result_field(0, 0).value_or(0))),
                errdetail("It could be called in place of a function of the extension."),
                errhint("Put it in another schema."));
    });
}

void refuse_forged_definition(Node *command) {
    if (!IsA(command, CreateTrigStmt) ||
        strcmp(strVal(llast(castNode(CreateTrigStmt, command)->funcname)), "definition") != 0)
        return;
    for (const FormData_pg_trigger &trigger : trigger_row(altered_object(command)).all()) {
        if (trigger.tgfoid != LedgerDefinition::marker_function())
            continue;
        for (const Oid table : {trigger.tgrelid, trigger.tgconstrrelid})
            if (OidIsValid(table))
                require_owner(table);
        // prune() reads this of all.
        for (const LedgerDefinition &definition : LedgerDefinition::of_table(trigger.tgrelid))
            definition.value("remember", INTERVALOID);
    }
}

void keep_triggers_firing(Node *command) {
    if (!has_action(command,
                    {AT_EnableTrig, AT_EnableTrigAll, AT_EnableTrigUser, AT_EnableReplicaTrig,
                     AT_DisableTrig, AT_DisableTrigAll, AT_DisableTrigUser}))
        return;
    const Oid table = altered_object(command);
    Vector<const char *> actions;
    for (const FormData_pg_trigger &trigger : triggers_of(table).all())
        if (trigger.tgenabled != TRIGGER_FIRES_ALWAYS && must_always_fire(trigger))
            actions.push_back(
                psprintf("ENABLE ALWAYS TRIGGER %s", quote_identifier(NameStr(trigger.tgname))));
    if (!actions.empty())
        execute("ALTER TABLE %s %s", qualified_name(table), comma_list(actions, std::identity()));
}

} // namespace advisory_ingest
