#include "stream/stream.h"

#include "server/catalog.h"
#include "server/neighbours.h"
#include "stream/digest.h"
#include "stream/rejects.h"

namespace advisory_ingest {

namespace {

// Locks no partition: a call waits only for those that it writes.
void require_durable(const char *name, Oid target, Dependencies &dependencies) {
    for (const Oid table : is_hypertable(target)
                               ? oids(find_all_inheritors(target, NoLock, nullptr))
                               : table_and_partitions(target, NoLock)) {
        dependencies.add(table);
        if (class_field(table, &FormData_pg_class::relpersistence)
                .value_or(RELPERSISTENCE_PERMANENT) != RELPERSISTENCE_PERMANENT)
            ereport(
                ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream \"%s\" cannot write to table \"%s\", which is unlogged", name,
                       get_rel_name(table)),
                errdetail("A crash would take its rows while the stream still knew their keys."));
        if (get_rel_relkind(table) == RELKIND_FOREIGN_TABLE)
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream \"%s\" cannot write to foreign table \"%s\"", name,
                           get_rel_name(table)),
                    errdetail("Its rows would not commit together with their keys."));
    }
}

Target *load_target(const LedgerDefinition &definition, Dependencies &dependencies) {
    if (!OidIsValid(definition.target))
        return nullptr;
    require_durable(definition.name, definition.target, dependencies);
    return create<Target>(definition, dependencies);
}

KeyReader *make_key_reader(const char *name, const LedgerStorage &storage, const Target *target) {
    if (target == nullptr)
        return create<KeyReader>(storage.key_types);

    const auto agree = [](const SettableColumn &column, const KeyColumn &logged) {
        return column.conversion->base_type() == getBaseType(logged.type) &&
               column.collation == logged.collation;
    };
    if (!std::ranges::equal(target->key(), storage.shape.columns, agree))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("the key of stream \"%s\" no longer has the types of its target's columns",
                       name),
                errhint("Drop the stream and create it again."));
    return create<KeyReader>(mapped(target->key(), &SettableColumn::type));
}

// An index on more columns than the key, or on a parent of inheritance, would let a key in twice.
bool has_unique_key(const Target &target, Dependencies &dependencies) {
    if (get_rel_relkind(target.table()) != RELKIND_PARTITIONED_TABLE)
        if (const List *children = find_inheritance_children(target.table(), NoLock)) {
            dependencies.add(linitial_oid(children));
            return false;
        }
    return target.arbiter().size() == target.key().size();
}

Stream *load(LedgerName name, Dependencies &dependencies) {
    // The target comes before the log, as it does for DDL that a stream follows.
    const LedgerDefinition definition =
        LedgerDefinition::read_locked(name, dependencies, [&](const LedgerDefinition &found) {
            if (OidIsValid(found.target))
                dependencies.add(found.target, RowExclusiveLock);
            LockRelationOid(found.log, RowExclusiveLock);
        });
    const LedgerStorage storage = LedgerStorage::load(definition.log, dependencies);
    Target *target = load_target(definition, dependencies);
    const bool is_learning = target != nullptr && definition["learning"] != nullptr;
    return create<Stream>(
        Subject{name.kind, name.name, definition.log}, storage, Retention::of(definition),
        definition.is_set_to("on_mismatch", "error"), make_key_reader(name.name, storage, target),
        create<Conversion>(ColumnType{JSONBOID}, Conversion::Purpose::value), target,
        definition.is_set_to("on_error", "reject")
            ? Rejects::prepare_insert(name, storage.pages.owner, dependencies)
            : nullptr,
        is_learning, is_learning && has_unique_key(*target, dependencies));
}

} // namespace

const Stream &Stream::named(Datum name) {
    require_coordinator();
    return cached_by_name<Stream>("stream", name, load);
}

const Stream &Stream::to_use(Datum name) {
    const Stream &stream = named(name);
    stream.storage.require_claim_right(stream.subject);
    return stream;
}

void Stream::require_learned(bool makes_rows) const {
    if (is_learning && !(makes_rows && index_stands_in))
        ereport(
            ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("stream \"%s\" has not yet learned the keys of its target", subject.name),
            errdetail("%s",
                      index_stands_in
                          ? "The target's unique index stands in only for calls that insert rows."
                          : "The target has no unique index on just the key to stand in."),
            errhint("Its owner can run CALL advisory_ingest.learn_keys(%s).",
                    quote_literal_cstr(subject.name)));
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
