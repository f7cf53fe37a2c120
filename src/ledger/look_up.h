// Looking keys up in a ledger without the claim protocol: no lock is taken, and nothing waits.
#pragma once

#include "ledger/probe.h"

namespace advisory_ingest {

struct LookUp {
    std::span<std::optional<Appearance>> latest; // for each key, in the keys' order
    TransactionId doubtful_writer = InvalidTransactionId;

    // The index is complete.
    static LookUp in_index(LedgerIndex &index, Keys keys);
    // On a standby, which has no index of the newest keys, it reads the whole log.
    static LookUp in_ledger(const LedgerStorage &storage, Keys keys);

    // When the key was claimed or learned, if it is known.
    std::optional<TimestampTz> known_since(size_t key, TimestampTz cutoff) const {
        const std::optional<Appearance> &found = latest[key];
        return found && !found->is_tombstone && (found->claimed_at >= cutoff || found->is_own)
                   ? std::optional(found->claimed_at)
                   : std::nullopt;
    }
};

} // namespace advisory_ingest
