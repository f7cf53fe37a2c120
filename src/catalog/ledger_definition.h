// How a stream or a counter is recorded: as triggers on its table of pages, and nowhere else.
//
//   CREATE TRIGGER settings ... EXECUTE FUNCTION definition('stream', 'clicks', 'key={id}', ...)
//   CREATE CONSTRAINT TRIGGER log ... FROM stream_clicks_log ... EXECUTE FUNCTION definition()
//
// The table has no rows, so they never fire. The first has the settings. Each of the others is a
// link to one table: log, target, shards or held. The server checks the right to make a link,
// follows renames, dumps the table's name, and records a dependency that leads from the table back
// to here. Definitions are read as catalogs are: the latest, whatever the snapshot, under no lock.
#pragma once

#include "keys/arguments.h"
#include "server/cache.h"

namespace advisory_ingest {

inline constexpr const char *storage_schema = "advisory_ingest";
// Of the stream and the counter that come with the extension.
inline constexpr std::string_view default_name = "default";

using Names = std::span<const char *const>;

// What users call a stream or counter, and what its relations are called after that.
struct LedgerName {
    const char *kind; // "stream" or "counter"
    const char *name;

    bool is_stream() const { return strcmp(kind, "stream") == 0; }
    // The part is one such as "log" or "rejects".
    const char *of(const char *part) const;
    const char *qualified(const char *part) const {
        return quote_qualified_identifier(storage_schema, of(part));
    }
    // InvalidOid if there is no such relation. Takes no lock, and needs no right.
    Oid find(const char *part) const;
    // Raises unless that table of pages exists, and is the caller's.
    void require_owner(Oid pages) const;
    [[noreturn]] void raise_unknown() const;
    [[noreturn]] void raise_unusable(const char *reason) const;
};

struct LedgerDefinition : LedgerName {
    Oid pages = InvalidOid;
    // InvalidOid where there is no link, as in the middle of a restore.
    Oid log = InvalidOid;
    Oid target = InvalidOid;
    Oid shards = InvalidOid;
    Oid held = InvalidOid;
    Names settings = {}; // such as "remember=7 days"

    // That of the triggers. InvalidOid until the extension has been updated.
    static Oid marker_function();

    static std::optional<LedgerDefinition> named(LedgerName name);
    static Vector<LedgerDefinition> all();
    // Those of which it is the table of pages, or which have a link to it.
    static Vector<LedgerDefinition> of_table(Oid table);
    static std::optional<LedgerDefinition> of_log(Oid log);

    // For a cached object. lock(definition) locks its tables. The whole definition can be replaced
    // during that wait, so it counts only once it has been read under the locks.
    template <typename Lock>
    static LedgerDefinition read_locked(LedgerName name, Dependencies &dependencies, Lock lock) {
        for (std::array<Oid, 3> locked{};;) {
            const LedgerDefinition definition = read_complete(name, dependencies);
            const std::array links{definition.log, definition.target, definition.shards};
            if (std::exchange(locked, links) == links)
                return definition;
            lock(definition);
        }
    }

    bool has_all_links() const;

    // A setting that is absent is null.
    const char *operator[](const char *setting) const;
    bool is_set_to(const char *setting, std::string_view value) const;
    NullableDatum value(const char *setting, Oid type) const;
    std::optional<Names> names(const char *setting) const;
    void set(const char *setting, const char *value);
    void set(const char *setting, NullableDatum value, Oid type);
    void set(const char *setting, Names names);

    // Writes the settings and any new links, with the caller's rights. Writers go on meanwhile.
    void store() const;

private:
    static LedgerDefinition read_complete(LedgerName name, Dependencies &dependencies);
};

// The cached stream or counter whose name is that text; load(name, dependencies) makes it.
template <typename T, typename Load>
T &cached_by_name(const char *kind, Datum name, Load load) {
    const std::string_view key = bytes_of(name);
    if (key.size() >= NAMEDATALEN)
        LedgerName{kind, TextDatumGetCString(name)}.raise_unknown();
    return cached<T>(key, [&](Dependencies &dependencies) {
        return load(LedgerName{kind, TextDatumGetCString(name)}, dependencies);
    });
}

} // namespace advisory_ingest
