// A call's events, with what the ledger says of their keys.
#pragma once

#include "stream/events.h"

namespace advisory_ingest {

// One for each input.
struct Answers {
    std::span<bool> accepted;
    std::span<bool> rejected;
};

// Lives in the call's memory and not on the stack, where a change just before an error's jump could
// be lost.
struct Batch {
    Batch(const Stream &of_stream, const Inputs &sent);

    // Keys are always claimed all at once, since claiming them range by range would leave the order
    // that prevents deadlocks.
    void claim();
    // Lets the first event of each new key in the range win it, unless an earlier one has.
    std::span<const uint32> choose(size_t begin, size_t end) const;
    bool is_key_won(uint32 event) const { return is_won_[statuses[event].first]; }
    // Lets later events win the keys of these.
    void unchoose(std::span<const uint32> chosen) const;
    // Inserts their rows in one statement.
    void accept(std::span<const uint32> chosen, Progress *progress = nullptr) const;
    void reject(uint32 event, const ErrorData &error) const;

    const Stream &stream;
    const Inputs &inputs;
    Rejects *rejects; // null unless bad events are set aside
    Events events;
    Ledger ledger;
    Answers answers;
    std::span<const KeyStatus> statuses;

private:
    std::span<bool> is_won_; // at the first event of each new key
};

} // namespace advisory_ingest
