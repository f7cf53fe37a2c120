// Forgetting all keys of a ledger.
#pragma once

#include "catalog/ledger_definition.h"

namespace advisory_ingest {

// Waits for the ledger's writers, and keeps new ones out until the transaction ends; a rollback
// brings the keys back. The caller owns the ledger, and has already locked the tables that calls
// lock before the log.
void empty_ledger(const LedgerDefinition &ledger);

} // namespace advisory_ingest
