// Deleting all of a ledger's expired rows on request.
#pragma once

#include "ledger/expiry.h"

namespace advisory_ingest {

// Nothing unless the caller owns it.
std::optional<LedgerDefinition> own_ledger_of(Oid log);

// Passes over the logs that the caller does not own. Needs SPI, and commits as it goes if it can.
void prune(std::span<const Oid> logs, IfBusy if_busy);

} // namespace advisory_ingest
