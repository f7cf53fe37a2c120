#include "stream/stream.h"

#include "ledger/registry.h"
#include "server/catalog.h"
#include "server/list.h"
#include "stream/digest.h"
#include "stream/rejects.h"

namespace advisory_ingest {

namespace {

constexpr const char *kind = "stream";

std::optional<std::span<const char *const>> names_in(NullableDatum array) {
    if (array.isnull)
        return std::nullopt;
    const Argument elements = Argument::of_array(array.value, "columns");
    Vector<const char *> names;
    for (size_t i = 0; i < elements.size(); i++)
        if (!elements.nulls[i])
            names.push_back(TextDatumGetCString(elements.values[i]));
    return names;
}

bool is_set_to(const RegistryRow &settings, const char *setting, std::string_view value) {
    const char *actual = settings.string(setting);
    return actual != nullptr && actual == value;
}

// InvalidOid for keys only.
Oid target_of(const RegistryRow &settings) {
    if (settings["name"].isnull)
        return get_relname_relid("events", get_namespace_oid(storage_schema, false));
    return settings["target"].isnull ? InvalidOid : DatumGetObjectId(settings["target"].value);
}

Oid lock_log(const char *name) {
    const Oid log = find_storage(kind, name, "log", RowExclusiveLock);
    if (!OidIsValid(log))
        raise_unknown(kind, name);
    return log;
}

// The target is locked before the log, as it is by DDL that a stream follows. Such DDL changes the
// settings too, and the whole stream can be replaced during a wait for its log, so they count only
// once they have been read under both locks.
RegistryRow read_settings_under_locks(const char *name, Dependencies &dependencies) {
    for (std::optional<Oid> locked;;) {
        const RegistryRow settings = RegistryRow::read(kind, name, dependencies);
        const Oid target = target_of(settings);
        if (target == locked)
            return settings;
        if (OidIsValid(target))
            dependencies.add(target, RowExclusiveLock);
        lock_log(name);
        locked = target;
    }
}

// Locks no partition: a call waits only for those that it writes.
void require_durable(const char *name, Oid target, Dependencies &dependencies) {
    for (const ListCell &cell : cells(table_and_partitions(target, NoLock))) {
        dependencies.add(cell.oid_value);
        if (class_field(cell.oid_value, &FormData_pg_class::relpersistence)
                .value_or(RELPERSISTENCE_PERMANENT) != RELPERSISTENCE_PERMANENT)
            ereport(
                ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream \"%s\" cannot write to table \"%s\", which is unlogged", name,
                       get_rel_name(cell.oid_value)),
                errdetail("A crash would take its rows while the stream still knew their keys."));
        if (get_rel_relkind(cell.oid_value) == RELKIND_FOREIGN_TABLE)
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream \"%s\" cannot write to foreign table \"%s\"", name,
                           get_rel_name(cell.oid_value)),
                    errdetail("Its rows would not commit together with their keys."));
    }
}

Target *load_target(const char *name, const RegistryRow &settings, Dependencies &dependencies) {
    const Oid table = target_of(settings);
    if (!OidIsValid(table))
        return nullptr;
    if (get_rel_name(table) == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("the target of stream \"%s\" does not exist any more", name));
    require_durable(name, table, dependencies);
    if (settings["name"].isnull) {
        static constexpr std::array default_key{"key"};
        return create<Target>(Target::Settings{table, default_key, "payload", std::nullopt});
    }
    return create<Target>(
        Target::Settings{table, names_in(settings["key"]).value_or(std::span<const char *const>()),
                         settings.string("payload"), names_in(settings["columns"])});
}

KeyReader *make_key_reader(const char *name, const LedgerStorage &storage, const Target *target) {
    if (target == nullptr)
        return create<KeyReader>(storage.key_types);

    const auto agree = [](const TargetColumn &column, const KeyColumn &logged) {
        return column.conversion->base_type() == getBaseType(logged.type) &&
               column.collation == logged.collation;
    };
    if (!std::ranges::equal(target->key(), storage.shape.columns, agree))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("the key of stream \"%s\" no longer has the types of its target's columns",
                       name),
                errhint("Drop the stream and create it again."));
    const std::span<ColumnType> types = allocate<ColumnType>(target->key().size());
    std::ranges::transform(target->key(), types.begin(), &TargetColumn::type);
    return create<KeyReader>(types);
}

Stream *load(const char *name, Dependencies &dependencies) {
    const RegistryRow settings = read_settings_under_locks(name, dependencies);
    const Oid log = lock_log(name);
    const LedgerStorage storage = LedgerStorage::load(log, dependencies);
    Target *target = load_target(name, settings, dependencies);
    const bool rejects = is_set_to(settings, "on_error", "reject");
    return create<Stream>(
        Subject{kind, name, log}, storage, Retention::from(settings["remember"]),
        is_set_to(settings, "on_mismatch", "error"), make_key_reader(name, storage, target),
        create<Conversion>(ColumnType{JSONBOID}, Conversion::Purpose::value), target,
        target != nullptr ? create<RowReader>(*target) : nullptr,
        rejects ? Rejects::prepare_insert(name, storage.owner, dependencies) : nullptr);
}

} // namespace

const Stream &Stream::named(Datum name) {
    return cached_by_name<Stream>(kind, name, load);
}

Target &Stream::require_target() const {
    if (target == nullptr)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream \"%s\" has no target table", subject.name),
                errhint("Use claim_once() or claim_batch() with it."));
    return *target;
}

int64 Stream::digest_of_payload(NullableDatum payload) const {
    return payload.isnull
               ? digest_of_null
               : digest_of_jsonb(to_jsonb->from(target->payload()->type.type, payload.value));
}

} // namespace advisory_ingest
