#include "ledger/reset.h"

#include "server/catalog.h"
#include "server/scopes.h"
#include "server/statement.h"

namespace advisory_ingest {

// The log gets an empty index, and the next user starts the tail over for that.
void empty_ledger(const LedgerDefinition &ledger) {
    if (!OidIsValid(ledger.log))
        ledger.raise_unusable("Its key log is missing. Is a restore still running?");
    as_owner(owner_of(ledger.log), [&] { execute("TRUNCATE %s", qualified_name(ledger.log)); });

    // Those who were told that a key is known have their predicate locks here: see ledger.h.
    Relation pages = table_open(ledger.pages, AccessShareLock);
    CheckTableForSerializableConflictIn(pages);
    table_close(pages, NoLock);
}

} // namespace advisory_ingest
