// How a guard is recorded: as two triggers on its table, and nowhere else.
//
// The first runs before each row and has the guard's settings as arguments; the second gives the
// verdict after it. So a guard is dumped, restored, cloned to partitions and dropped with its table
// by the server itself. They know the index by name, because its OID changes with REINDEX
// CONCURRENTLY, and because a restore may create them first.
#pragma once

#include "server/memory.h"

namespace advisory_ingest::guard {

enum class OnDuplicate { error, skip };

OnDuplicate parse_on_duplicate(const char *word);

struct Definition {
    Oid table;
    const char *trigger; // the name of the first trigger
    const char *index;
    OnDuplicate on_duplicate;
    bool nulls_distinct;

    // Creates the triggers, or replaces them.
    void write() const;
    void erase() const;
    // A clean-up notes how far it is in the first trigger's comment.
    void forget_progress() const;

    struct Triggers {
        Oid first; // InvalidOid if it is missing
        // Changes with each change to either, and with a rewrite of pg_trigger. None unless both
        // fire for every row.
        std::optional<uint64> version;
    };
    Triggers triggers_on(Oid partition) const;
};

// InvalidOid if the table has no index of that name.
Oid find_index(Oid table, const char *name);

// Whether this is the function of a guard's first trigger.
bool is_claim_function(Oid function);

// These leave out the guards of a table further up.
Vector<Definition> guards_of(Oid table);
std::optional<Definition> guard_on(Oid table, const char *index);
const char *unused_trigger_name(Oid table, const char *index);

// The table, then those of which it is a partition, from the nearest upward.
Vector<Oid> table_and_ancestors(Oid table);

} // namespace advisory_ingest::guard
