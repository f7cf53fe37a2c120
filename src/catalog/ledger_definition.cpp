#include "catalog/ledger_definition.h"

#include "keys/keys.h"
#include "server/catalog.h"
#include "server/neighbours.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

constexpr std::array links{
    std::pair("log", &LedgerDefinition::log), std::pair("target", &LedgerDefinition::target),
    std::pair("shards", &LedgerDefinition::shards), std::pair("held", &LedgerDefinition::held)};

std::optional<LedgerDefinition> definition_on(Oid pages) {
    if (get_rel_namespace(pages) != get_namespace_oid(storage_schema, false))
        return std::nullopt;
    LedgerDefinition definition{{"", ""}, pages};
    triggers_of(pages).for_each([&](const FormData_pg_trigger &trigger, HeapTuple row) {
        const std::string_view name =
            trigger.tgfoid == LedgerDefinition::marker_function() ? NameStr(trigger.tgname) : "";
        if (name == "settings" && trigger.tgnargs >= 2) {
            const Names arguments = trigger_arguments(row);
            definition.kind = arguments[0];
            definition.name = arguments[1];
            definition.settings = arguments.subspan(2);
        }
        for (const auto &[link, table] : links)
            if (name == link)
                definition.*table = trigger.tgconstrrelid;
    });
    // Anybody can put such triggers on a table of their own, with another's name in them.
    const bool has_kind = definition.is_stream() || strcmp(definition.kind, "counter") == 0;
    return has_kind && definition.find("pages") == pages ? std::optional(definition) : std::nullopt;
}

// Those whose settings or links depend on the object, which is a table or the triggers' function.
Vector<LedgerDefinition> definitions_using(Oid catalog, Oid object) {
    Vector<LedgerDefinition> definitions;
    for (const Oid id : dependents_of({catalog, object, 0}, TriggerRelationId))
        for (const FormData_pg_trigger &trigger : trigger_row(id).all())
            if (strcmp(NameStr(trigger.tgname), "settings") == 0 ||
                (catalog == RelationRelationId && trigger.tgconstrrelid == object))
                if (const auto definition = definition_on(trigger.tgrelid))
                    definitions.push_back(*definition);
    return definitions;
}

// The value, if the text is that setting's.
const char *value_of(const char *setting, const char *text) {
    const size_t length = strlen(setting);
    return strncmp(text, setting, length) == 0 && text[length] == '=' ? text + length + 1 : nullptr;
}

} // namespace

// Users type the names of these, so they have no prefix.
const char *LedgerName::of(const char *part) const {
    return strcmp(part, "rejects") == 0 || strcmp(part, "totals") == 0 || strcmp(part, "holds") == 0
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

void LedgerName::require_owner(Oid pages) const {
    if (!OidIsValid(pages))
        raise_unknown();
    if (!compat::owns_relation(pages, GetUserId()))
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("must be owner of %s \"%s\"", kind, name));
}

void LedgerName::raise_unknown() const {
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("%s \"%s\" does not exist", kind, name),
            errhint("Create it with advisory_ingest.create_%s().", kind));
}

void LedgerName::raise_unusable(const char *reason) const {
    ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("%s \"%s\" cannot be used", kind, name), errdetail("%s", reason));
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
        if (!found->has_all_links())
            name.raise_unusable("One of its tables is missing. Is a restore still running?");
        if (owner_of(found->log) != owner_of(found->pages))
            name.raise_unusable("Its key log and its table of pages must have the same owner.");
        require_own_rows(found->log, name.is_stream() ? "a stream" : "a counter");
        return *found;
    }
}

bool LedgerDefinition::has_all_links() const {
    if (is_stream())
        return OidIsValid(log) && OidIsValid(target) == ((*this)["key"] != nullptr);
    return OidIsValid(log) && OidIsValid(shards) && OidIsValid(held) == is_set_to("bounded", "t");
}

Oid LedgerDefinition::marker_function() {
    return GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum("definition"),
                           PointerGetDatum(buildoidvector(nullptr, 0)),
                           ObjectIdGetDatum(get_namespace_oid(storage_schema, false)));
}

Vector<LedgerDefinition> LedgerDefinition::all() {
    return definitions_using(ProcedureRelationId, marker_function());
}

Vector<LedgerDefinition> LedgerDefinition::of_table(Oid table) {
    return definitions_using(RelationRelationId, table);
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
    for (const char *text : settings)
        if (const char *value = value_of(setting, text))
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
    Vector<const char *> changed;
    for (const char *text : settings)
        if (value_of(setting, text) == nullptr)
            changed.push_back(text);
    if (value != nullptr)
        changed.push_back(psprintf("%s=%s", setting, value));
    // So that equal definitions give equal dumps.
    std::ranges::sort(changed, std::less<std::string_view>());
    settings = changed;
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
    Vector arguments{kind, name};
    arguments.append(settings);
    execute("CREATE OR REPLACE TRIGGER settings AFTER UPDATE ON %s"
            " FOR EACH ROW EXECUTE FUNCTION advisory_ingest.definition(%s)",
            table, comma_list(arguments, quote_literal_cstr));
}

} // namespace advisory_ingest
