// Finding the latest log row of each of some keys.
#pragma once

#include "ledger/key_log.h"
#include "ledger/ledger_index.h"

namespace advisory_ingest {

struct HashedKey {
    Hash value;
    uint32 input; // its place in the batch

    Hash hash() const { return value; }
    auto operator<=>(const HashedKey &) const = default;
};

// In the order of their hashes under that index's seed.
std::span<HashedKey> hash_and_sort(Keys keys, const LedgerIndex &index);

// The latest appearance of a key in the log, committed or by this transaction.
struct Appearance {
    TimestampTz claimed_at;
    TimestampTz oldest_claimed_at; // of all the key's appearances
    uint32 appearances;
    TransactionId writer;
    bool is_own;
    bool is_tombstone;
    std::optional<int64> mark;

    // The time for a row that is to override this one: the clock can stand still or go back.
    TimestampTz time_after(TimestampTz now) const {
        return std::max(now, std::min(claimed_at, END_TIMESTAMP - 2) + 1);
    }
};

class Probe {
public:
    // Wanted is in the order of hashes, and refers to keys.
    Probe(LedgerIndex &index, Keys keys, std::span<const HashedKey> wanted);
    // For the keys of the reader's current row; it has been run.
    static Probe of_row(LedgerIndex &index, LogReader &row);

    // Returns the writer of some key that is in doubt, or InvalidTransactionId. Can be run again.
    TransactionId run();
    // One for each wanted key.
    std::span<const std::optional<Appearance>> latest() const { return latest_; }
    const Hits &hits() const { return hits_; }

private:
    void confirm_hits();
    size_t confirm(const HashedKey &key, std::span<const Entry> entries,
                   std::optional<Appearance> &latest);
    void remove_dead_entries(Hash hash);

    LedgerIndex &index_;
    Keys keys_;
    std::span<const HashedKey> wanted_;
    Vector<Hash> hashes_;
    RankRange ranks_;
    LogReader reader_;
    Hits hits_;
    std::span<std::optional<Appearance>> latest_;
    TransactionId doubtful_writer_ = InvalidTransactionId;
    size_t stale_entries_ = 0;
};

} // namespace advisory_ingest
