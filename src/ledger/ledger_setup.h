// Creating, changing and dropping what streams and counters have in common.
//
// Statements run with the caller's rights, and need a fixed search_path.
#pragma once

#include "catalog/ledger_definition.h"

namespace advisory_ingest {

// These lock the name until the transaction ends.

// Returns the table of pages, if there is one.
Oid lock_name(LedgerName name);
// False if it exists and may do so.
bool should_create(LedgerName name, bool if_not_exists);
// False if it does not exist and need not. Raises unless the caller owns it.
bool should_drop(LedgerName name, bool if_exists);
// Raises unless the caller owns it.
LedgerDefinition definition_to_change(LedgerName name);

struct KeyType {
    Oid type;
    int32 typmod;
    Oid collation;

    static KeyType of(Oid type) { return {type, -1, get_typcollation(type)}; }
    bool operator==(const KeyType &) const = default;
    // As the key log declares a column of such keys.
    const char *array_sql() const;
};

// The definition is still to be stored.
LedgerDefinition create_ledger(LedgerName name, std::span<const KeyType> key);
// What create_ledger was given, as it is now. Takes no lock.
Vector<KeyType> logged_key(const LedgerDefinition &definition);

// Takes an interval, null, or unchanged_interval.
void change_remember(LedgerDefinition &definition, NullableDatum remember);
inline constexpr Interval unchanged_interval{0, 0, -178000000 * MONTHS_PER_YEAR};

// Forgets all keys. Waits for the ledger's writers, and keeps new ones out until the transaction
// ends; a rollback brings the keys back. The caller owns the ledger, and has already locked the
// tables that calls lock before the log.
void empty_ledger(const LedgerDefinition &ledger);

// All that exist and have the ledger's owner, in the order in which calls lock them.
Vector<Oid> relations_of_ledger(LedgerName name);
// Drops those. It can do without a definition.
void drop_ledger(LedgerName name, DropBehavior behavior = DROP_RESTRICT);
void refuse_to_drop_default(LedgerName name);

} // namespace advisory_ingest
