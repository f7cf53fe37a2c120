#include "stream/pending_keys.h"

namespace advisory_ingest {

bool PendingKeys::contains(Key key) {
    using HashAndIndex = decltype(by_hash_)::value_type;
    const auto hash = [&](Key of) { return shape_.hash(of, MyStartTimestamp); };
    if (by_hash_.empty()) {
        const auto all =
            in_context(context_, [&] { return allocate<HashAndIndex>(chosen_.size()); });
        std::ranges::transform(chosen_, all.begin(), [&](uint32 index) {
            CHECK_FOR_INTERRUPTS();
            return HashAndIndex{hash(keys_[index]), index};
        });
        std::ranges::sort(all);
        by_hash_ = all;
    }
    return std::ranges::any_of(
        std::ranges::equal_range(by_hash_, hash(key), {}, &HashAndIndex::first),
        [&](const HashAndIndex &other) { return shape_.equal(key, keys_[other.second]); });
}

void PendingKeys::refuse_claim_of_any(const Subject &stream, Keys keys) {
    for (PendingKeys *call = innermost_; call != nullptr; call = call->outer_)
        for (size_t i = 0; call->log_ == stream.relation && i < keys.size(); i++) {
            CHECK_FOR_INTERRUPTS();
            if (call->contains(keys[i]))
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("cannot claim a key while stream \"%s\" is inserting its row",
                               stream.name),
                        errdetail("The stream has claimed key %s already, so it would pass for a "
                                  "duplicate.",
                                  call->shape_.describe(keys[i])),
                        errhint("Remove the claim from the target's trigger, or give it a stream "
                                "of its own."));
        }
}

} // namespace advisory_ingest
