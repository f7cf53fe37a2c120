// The ledger: the set of keys that a stream or a counter has seen.
//
// It runs the claim protocol over a key log and its index. Keys fall by hash into a few buckets,
// each with a lock. A batch goes through its keys in the order of their hashes, in short steps:
// lock, probe, append a log row, unlock. So batches follow one another like a pipeline, and one
// that waits for a key has written only keys of lower hashes, which rules out a cycle of waits
// among batches.
//
// Under SERIALIZABLE, an answer of "known" is a read that a later forget or put must follow. It
// takes a predicate lock, but not on the log, where it could be promoted to the whole table and so
// conflict with every new key. It locks the empty table of pages, with the key's hash for a page
// number. Only those who override a known key look for conflicts there.
#pragma once

#include "ledger/expiry.h"
#include "ledger/storage.h"
#include "server/function_ref.h"

namespace advisory_ingest {

// A known key came with other contents than the first time.
inline constexpr int errcode_payload_mismatch = MAKE_SQLSTATE('I', 'D', '0', '0', '1');

// What a key's state was before the call.
struct KeyStatus {
    uint32 first; // the first input with an equal key; the other fields are that input's
    bool was_known;
    bool has_mark;
    int64 mark; // stored with a known key
};

class Ledger {
public:
    // Opens the ledger for one call, rebuilding its index if need be. The caller checks rights.
    // The clock is read once, so the keys of a call expire together.
    Ledger(const LedgerStorage &storage, Subject subject, Retention retention);
    void close();

    // All of these give one status for each key. Marks are none, or one for each key.

    // Records the keys that are not known, after waiting for any that are in doubt.
    std::span<KeyStatus> claim(Keys keys, std::span<const int64> marks = {}) {
        return run(Action::claim, keys, marks);
    }
    // Makes known keys new again.
    std::span<KeyStatus> forget(Keys keys) { return run(Action::forget, keys, {}); }
    // Records the keys as from now, known or not. Statuses have the old marks.
    std::span<KeyStatus> put(Keys keys, std::span<const int64> marks) {
        return run(Action::put, keys, marks);
    }
    // Like put, as keys that were learned from a target.
    void put_learned(Keys keys) { run(Action::put_learned, keys, {}); }
    // Like put, for the keys to which revision(input, status) gives a mark. That is called once
    // for each distinct key, while nobody else can write it, and must not wait.
    using Revision = FunctionRef<std::optional<int64>(size_t, const KeyStatus &)>;
    std::span<KeyStatus> revise(Keys keys, Revision revision);
    // Only looks, with no lock, wait or write. A key in doubt counts as not known.
    std::span<KeyStatus> peek(Keys keys) { return run(Action::peek, keys, {}); }

    // Adds to the statistics that the views show.
    void count_outcomes(size_t accepted, size_t duplicates) const;

private:
    enum class Action { claim, forget, put, put_learned, revise, peek };
    class Batch;

    std::span<KeyStatus> run(Action action, Keys keys, std::span<const int64> marks);

    const LedgerStorage &storage_;
    Subject subject_;
    Retention retention_;
    Relation log_;
    LedgerIndex index_;
    TimestampTz now_;
};

// True for the one input of a claim that recorded its key.
inline bool is_accepted(std::span<const KeyStatus> statuses, size_t input) {
    return statuses[input].first == input && !statuses[input].was_known;
}

} // namespace advisory_ingest
