// How a guard is recorded: as two triggers on its table, and nowhere else.
//
// The first runs before each row and has the guard's settings as arguments; the second checks the
// row again after it. So a guard is dumped, restored, cloned to partitions and dropped with its
// table by the server itself. They know the index by name, because its OID changes with REINDEX
// CONCURRENTLY, and because a restore may create them first.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

struct GuardDefinition {
    Oid table;
    const char *trigger; // the name of the first trigger
    const char *index;
    bool skips;
    bool nulls_distinct;

    const char *on_duplicate() const { return skips ? "skip" : "error"; }
    // Dumps have these names.
    std::array<const char *, 2> trigger_names() const {
        return {trigger, psprintf("%s_verdict", trigger)};
    }

    // What the table advisory_ingest.clean_ups knows of old duplicates. A clean-up begins before it
    // reads the table, and whatever lets duplicates in forgets it, so that it cannot report later.
    void begin_clean_up() const;
    void note_keys_left(int64 keys) const;
    void forget_clean_up() const;
    bool is_clean() const;

    // The triggers on the table, or their clones on a partition.
    struct Triggers {
        Oid first = InvalidOid;
        std::array<char, 2> enabled{TRIGGER_DISABLED, TRIGGER_DISABLED}; // so if missing
        // Changes with each change to either, and with a rewrite of pg_trigger. None unless both
        // fire for every row.
        std::optional<uint64> version;
        bool is_own_change = false; // of this transaction
    };
    Triggers triggers_on(Oid partition, Snapshot catalogs = nullptr) const;
};

// Whether this is the function of a guard's first trigger.
bool is_claim_function(Oid function);

// These leave out the guards of a table further up.
Vector<GuardDefinition> guards_of(Oid table);
std::optional<GuardDefinition> guard_on(Oid table, const char *index);

} // namespace advisory_ingest
