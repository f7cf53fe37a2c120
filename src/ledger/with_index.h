// Opening a ledger's index for work other than claims.
#pragma once

#include "ledger/rebuild.h"

namespace advisory_ingest {

// Calls use(LedgerIndex &), after rebuilding the index if need be. The storage is locked.
template <typename Use>
void with_index(const LedgerStorage &storage, Use use) {
    Relation log = table_open(storage.log, NoLock);
    LedgerIndex index(log, storage);
    complete_index(index);
    use(index);
    index.close();
    table_close(log, NoLock);
}

} // namespace advisory_ingest
