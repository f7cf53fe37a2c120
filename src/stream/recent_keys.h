// Notices, in bounded memory, the keys that come again soon or often.
#pragma once

#include "keys/keys.h"

namespace advisory_ingest {

class RecentKeys {
public:
    explicit RecentKeys(KeyShape shape);

    // Remembers a copy of the key. True only if it has come before, but not always then.
    bool is_repeat(Key key);

private:
    struct Slot {
        Datum *key; // null if the slot is free
        uint32 hash;
        bool has_repeated;
    };

    Slot &slot_for(Key key, uint32 hash) const;
    void remember(Slot &slot, Key key, uint32 hash);
    void forget_single_keys();

    KeyShape shape_;
    uint64 seed_;
    MemoryContext context_; // of the slots and their keys
    std::span<Slot> slots_;
    size_t count_ = 0;
    size_t bytes_ = 0;
};

} // namespace advisory_ingest
