// The keys that a running call has claimed, while it inserts their rows.
//
// A trigger on the target that claims such a key would hear that it is a duplicate. If it dropped
// the row for that, the event would be lost with its key spent. So that claim is refused.
#pragma once

#include "keys/keys.h"
#include "locking/claim.h"

namespace advisory_ingest {

class PendingKeys {
public:
    // The chosen are indexes into the keys.
    PendingKeys(const Subject &stream, KeyShape shape, Keys keys, std::span<const uint32> chosen)
        : log_(stream.relation), shape_(shape), keys_(keys), chosen_(chosen) {}

    template <typename Insert>
    void during(Insert insert) {
        innermost_ = this;
        PG_TRY();
        { insert(); }
        PG_FINALLY();
        { innermost_ = outer_; }
        PG_END_TRY();
    }

    static void refuse_claim_of_any(const Subject &stream, Keys keys);

private:
    bool contains(Key key);

    static inline PendingKeys *innermost_ = nullptr;
    PendingKeys *const outer_ = innermost_;
    Oid log_;
    KeyShape shape_;
    Keys keys_;
    std::span<const uint32> chosen_;
    std::span<std::pair<uint64, uint32>> by_hash_; // made by the first that asks
    MemoryContext context_ = CurrentMemoryContext;
};

} // namespace advisory_ingest
