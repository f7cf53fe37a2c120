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

    KeyShape shape() const { return shape_; }
    std::span<const uint32> chosen() const { return chosen_; }
    // The key's place among the chosen. Quickest for keys that are sought in that order.
    std::optional<size_t> find(Key key);

    static void refuse_claim_of_any(const Subject &stream, Keys keys);

private:
    struct Place {
        uint64 hashed;
        size_t index;

        uint64 hash() const { return hashed; }
        bool operator<(const Place &other) const { return hashed < other.hashed; }
    };

    std::span<const Place> by_hash();

    static inline PendingKeys *innermost_ = nullptr;
    PendingKeys *const outer_ = innermost_;
    Oid log_;
    KeyShape shape_;
    Keys keys_;
    std::span<const uint32> chosen_;
    size_t next_ = 0;
    std::span<Place> by_hash_; // made when it is first needed
    MemoryContext context_ = CurrentMemoryContext;
};

} // namespace advisory_ingest
