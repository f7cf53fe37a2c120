#include "ddl/self_protection.h"

#include "catalog/ddl_results.h"
#include "catalog/ledger_definition.h"
#include "server/catalog.h"
#include "server/list.h"
#include "server/scopes.h"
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

bool switches_triggers(const ListCell &cell) {
    constexpr std::array actions{AT_EnableTrig,        AT_EnableTrigAll, AT_EnableTrigUser,
                                 AT_EnableReplicaTrig, AT_DisableTrig,   AT_DisableTrigAll,
                                 AT_DisableTrigUser};
    return std::ranges::count(actions, lfirst_node(AlterTableCmd, &cell)->subtype) > 0;
}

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
    if (std::ranges::count(on_tables, CreateCommandTag(command)) > 0)
        return;
    as_role(BOOTSTRAP_SUPERUSERID, [] {
        with_spi([] {
            if (Statement::make(find_overload, {})->run({}, {.snapshot = GetLatestSnapshot()}) > 0)
                ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                        errmsg("%s must belong to a superuser",
                               TextDatumGetCString(result_field(0, 0).value_or(0))),
                        errdetail("It could be called in place of a function of the extension."),
                        errhint("Put it in another schema."));
        });
    });
}

void refuse_forged_definition(Node *command) {
    if (!IsA(command, CreateTrigStmt) ||
        strcmp(strVal(llast(castNode(CreateTrigStmt, command)->funcname)), "definition") != 0)
        return;
    const CatalogRows created{TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid,
                              altered_object(command)};
    for (const FormData_pg_trigger &trigger : created.all<FormData_pg_trigger>()) {
        if (trigger.tgfoid != LedgerDefinition::marker_function())
            continue;
        for (const Oid table : {trigger.tgrelid, trigger.tgconstrrelid})
            if (OidIsValid(table) && !compat::owns_relation(table, GetUserId()))
                aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(table));
        // prune() reads this of all.
        for (const LedgerDefinition &definition : LedgerDefinition::of_table(trigger.tgrelid))
            definition.value("remember", INTERVALOID);
    }
}

void keep_triggers_firing(Node *command) {
    if (!IsA(command, AlterTableStmt) ||
        std::ranges::none_of(cells(castNode(AlterTableStmt, command)->cmds), switches_triggers))
        return;
    const Oid table = altered_object(command);
    Vector<const char *> actions;
    triggers_of(table).for_each([&](HeapTuple row, TupleDesc) {
        const auto &trigger = *reinterpret_cast<Form_pg_trigger>(GETSTRUCT(row));
        if (trigger.tgenabled != TRIGGER_FIRES_ALWAYS && must_always_fire(trigger))
            actions.push_back(quote_identifier(pstrdup(NameStr(trigger.tgname))));
    });
    if (!actions.empty())
        execute("ALTER TABLE %s %s", qualified_name(table),
                comma_list(actions, [](const char *name) {
                    return psprintf("ENABLE ALWAYS TRIGGER %s", name);
                }));
}

} // namespace advisory_ingest
