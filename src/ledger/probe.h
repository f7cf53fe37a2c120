// Finding the latest log row of each of some keys.
#pragma once

#include "hash_index/hash_index.h"
#include "ledger/key_log.h"

namespace advisory_ingest {

struct HashedKey {
    Hash value;
    uint32 input; // its place in the batch

    Hash hash() const { return value; }
    auto operator<=>(const HashedKey &) const = default;
};

// In the order of their hashes under that index's seed.
std::span<HashedKey> hash_and_sort(KeyShape shape, Keys keys, const HashIndex &index);

// The latest appearance of a key in the log, committed or by this transaction.
struct Generation {
    TimestampTz claimed_at;
    TimestampTz oldest_claimed_at; // of all the key's appearances
    TransactionId writer;
    bool is_own;
    bool is_tombstone;
    std::optional<int64> mark;
};

class Probe {
public:
    // Wanted is in the order of hashes, and refers to keys.
    Probe(Relation log, KeyShape shape, const HashIndex &index, Keys keys,
          std::span<const HashedKey> wanted);

    // Returns the writer of some key that is in doubt, or InvalidTransactionId. Can be run again.
    TransactionId run();
    // One for each wanted key.
    std::span<const std::optional<Generation>> latest() const { return latest_; }

private:
    std::optional<Generation> confirm(const HashedKey &key, std::span<const Entry> entries);
    void remove_dead_entries(Hash hash);

    KeyShape shape_;
    const HashIndex &index_;
    Keys keys_;
    std::span<const HashedKey> wanted_;
    LogReader reader_;
    Vector<Entry> found_;
    std::span<size_t> found_ends_;
    std::span<std::optional<Generation>> latest_;
    TransactionId doubtful_writer_ = InvalidTransactionId;
};

} // namespace advisory_ingest
