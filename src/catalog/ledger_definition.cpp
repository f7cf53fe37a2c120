#include "catalog/ledger_definition.h"

#include "keys/arguments.h"
#include "keys/keys.h"
#include "server/catalog.h"
#include "server/list.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

constexpr std::array links{std::pair("log", &LedgerDefinition::log),
                           std::pair("target", &LedgerDefinition::target),
                           std::pair("shards", &LedgerDefinition::shards)};

void read_settings(HeapTuple trigger, TupleDesc description, LedgerDefinition &definition) {
    const Names arguments = trigger_arguments(trigger, description);
    if (arguments.size() < 2)
        return;
    definition.kind = arguments[0];
    definition.name = arguments[1];
    for (const char *setting : arguments.subspan(2))
        definition.settings = lappend(definition.settings, const_cast<char *>(setting));
}

std::optional<LedgerDefinition> definition_on(Oid pages) {
    if (get_rel_namespace(pages) != get_namespace_oid(storage_schema, false))
        return std::nullopt;
    LedgerDefinition definition{{"", ""}, pages};
    triggers_of(pages).for_each([&](HeapTuple row, TupleDesc description) {
        const auto &trigger = *reinterpret_cast<Form_pg_trigger>(GETSTRUCT(row));
        const std::string_view name =
            trigger.tgfoid == LedgerDefinition::marker_function() ? NameStr(trigger.tgname) : "";
        if (name == "settings")
            read_settings(row, description, definition);
        for (const auto &[link, table] : links)
            if (name == link)
                definition.*table = trigger.tgconstrrelid;
    });
    // Anybody can put such triggers on a table of their own, with another's name in them.
    const bool has_kind = definition.is_stream() || strcmp(definition.kind, "counter") == 0;
    return has_kind && definition.find("pages") == pages ? std::optional(definition) : std::nullopt;
}

// Calls visit(trigger) for each trigger that depends on the object.
template <typename Visit>
void for_each_trigger_using(Oid catalog, Oid object, Visit visit) {
    for (const Oid id : dependents_of({catalog, object, 0}, TriggerRelationId))
        CatalogRows{TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid, id}.for_each(
            [&](HeapTuple row, TupleDesc) {
                visit(*reinterpret_cast<Form_pg_trigger>(GETSTRUCT(row)));
            });
}

void add_if_settings(const FormData_pg_trigger &trigger, Vector<LedgerDefinition> &definitions) {
    if (strcmp(NameStr(trigger.tgname), "settings") == 0)
        if (const std::optional<LedgerDefinition> definition = definition_on(trigger.tgrelid))
            definitions.push_back(*definition);
}

// The value, if that is the setting.
const char *value_of(const char *setting, const ListCell &cell) {
    const auto *text = static_cast<const char *>(lfirst(&cell));
    const size_t length = strlen(setting);
    return strncmp(text, setting, length) == 0 && text[length] == '=' ? text + length + 1 : nullptr;
}

} // namespace

// Users type the names of these two, so they have no prefix.
const char *LedgerName::of(const char *part) const {
    return strcmp(part, "rejects") == 0 || strcmp(part, "totals") == 0
               ? psprintf("%s_%s", name, part)
               : psprintf("%s_%s_%s", kind, name, part);
}

// The server would cut a longer name short, and might then find another relation.
Oid LedgerName::find(const char *part) const {
    const char *relation = of(part);
    return strlen(relation) < NAMEDATALEN
               ? get_relname_relid(relation, get_namespace_oid(storage_schema, false))
               : InvalidOid;
}

void LedgerName::raise_unknown() const {
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("%s \"%s\" does not exist", kind, name),
            errhint("Create it with advisory_ingest.create_%s().", kind));
    pg_unreachable();
}

void LedgerName::raise_unusable(const char *reason) const {
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("%s \"%s\" cannot be used", kind, name), errdetail("%s", reason));
    pg_unreachable();
}

// Looks again if another of that name has just taken its place.
std::optional<LedgerDefinition> LedgerDefinition::named(LedgerName name) {
    for (Oid tried = InvalidOid;;) {
        AcceptInvalidationMessages();
        const Oid pages = name.find("pages");
        if (std::exchange(tried, pages) == pages)
            return std::nullopt;
        if (const std::optional<LedgerDefinition> definition = definition_on(pages))
            return definition;
    }
}

LedgerDefinition LedgerDefinition::read_complete(LedgerName name, Dependencies &dependencies) {
    LookupExplicitNamespace(storage_schema, false);
    for (Oid watched = InvalidOid;;) {
        const std::optional<LedgerDefinition> found = named(name);
        if (!found)
            name.raise_unknown();
        if (std::exchange(watched, found->pages) != found->pages) {
            dependencies.add(watched);
            continue;
        }
        if (!OidIsValid(found->log) ||
            (name.is_stream() ? OidIsValid(found->target) != ((*found)["key"] != nullptr)
                              : !OidIsValid(found->shards)))
            name.raise_unusable("One of its tables is missing. Is a restore still running?");
        if (owner_of(found->log) != owner_of(found->pages))
            name.raise_unusable("Its key log and its table of pages must have the same owner.");
        return *found;
    }
}

Oid LedgerDefinition::marker_function() {
    return GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum("definition"),
                           PointerGetDatum(buildoidvector(nullptr, 0)),
                           ObjectIdGetDatum(get_namespace_oid(storage_schema, false)));
}

Vector<LedgerDefinition> LedgerDefinition::all() {
    Vector<LedgerDefinition> definitions;
    for_each_trigger_using(ProcedureRelationId, marker_function(),
                           [&](const FormData_pg_trigger &trigger) {
                               CHECK_FOR_INTERRUPTS();
                               add_if_settings(trigger, definitions);
                           });
    return definitions;
}

Vector<LedgerDefinition> LedgerDefinition::of_table(Oid table) {
    Vector<LedgerDefinition> definitions;
    for_each_trigger_using(RelationRelationId, table, [&](const FormData_pg_trigger &trigger) {
        if (trigger.tgconstrrelid != table)
            add_if_settings(trigger, definitions);
        else if (const std::optional<LedgerDefinition> definition = definition_on(trigger.tgrelid))
            definitions.push_back(*definition);
    });
    return definitions;
}

// A table that has changed hands can still have a link from its old owner.
std::optional<LedgerDefinition> LedgerDefinition::of_log(Oid log) {
    std::optional<LedgerDefinition> found;
    for (const LedgerDefinition &definition : of_table(log))
        if (definition.log == log && (!found || owner_of(definition.pages) == owner_of(log)))
            found = definition;
    return found;
}

const char *LedgerDefinition::operator[](const char *setting) const {
    for (const ListCell &cell : cells(settings))
        if (const char *value = value_of(setting, cell))
            return value;
    return nullptr;
}

bool LedgerDefinition::is_set_to(const char *setting, std::string_view value) const {
    const char *actual = (*this)[setting];
    return actual != nullptr && actual == value;
}

NullableDatum LedgerDefinition::value(const char *setting, Oid type) const {
    const char *text = (*this)[setting];
    Oid input = InvalidOid;
    Oid parameter = InvalidOid;
    getTypeInputInfo(type, &input, &parameter);
    return {OidInputFunctionCall(input, const_cast<char *>(text), parameter, -1), text == nullptr};
}

std::optional<Names> LedgerDefinition::names(const char *setting) const {
    const NullableDatum array = value(setting, TEXTARRAYOID);
    return array.isnull ? std::nullopt : std::optional<Names>(strings_in(array.value, setting));
}

void LedgerDefinition::set(const char *setting, const char *value) {
    List *others = NIL;
    for (const ListCell &cell : cells(settings))
        if (value_of(setting, cell) == nullptr)
            others = lappend(others, lfirst(&cell));
    settings = value != nullptr ? lappend(others, psprintf("%s=%s", setting, value)) : others;
}

void LedgerDefinition::set(const char *setting, NullableDatum value, Oid type) {
    with_exact_output(
        [&] { set(setting, value.isnull ? nullptr : value_as_text(value.value, type)); });
}

void LedgerDefinition::set(const char *setting, Names names) {
    set(setting, {text_array(names), false}, TEXTARRAYOID);
}

void LedgerDefinition::store() const {
    const char *table = qualified_name(pages);
    for (const auto &[link, linked] : links)
        if (OidIsValid(this->*linked) && !OidIsValid(get_trigger_oid(pages, link, true)))
            execute("CREATE CONSTRAINT TRIGGER %s AFTER UPDATE ON %s FROM %s"
                    " FOR EACH ROW EXECUTE FUNCTION advisory_ingest.definition()",
                    link, table, qualified_name(this->*linked));

    // In order, so that equal definitions give equal dumps.
    Vector<const char *> arguments;
    arguments.push_back(kind);
    arguments.push_back(name);
    for (const ListCell &cell : cells(settings))
        arguments.push_back(static_cast<const char *>(lfirst(&cell)));
    std::sort(arguments.begin() + 2, arguments.end(), std::less<std::string_view>());
    execute("CREATE OR REPLACE TRIGGER settings AFTER UPDATE ON %s"
            " FOR EACH ROW EXECUTE FUNCTION advisory_ingest.definition(%s)",
            table, comma_list(arguments, quote_literal_cstr));
}

} // namespace advisory_ingest
