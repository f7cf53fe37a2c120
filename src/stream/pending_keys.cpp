#include "stream/pending_keys.h"

#include "keys/hash_sort.h"

namespace advisory_ingest {

std::span<const PendingKeys::Place> PendingKeys::by_hash() {
    if (by_hash_.empty())
        by_hash_ = in_context(context_, [&] {
            const std::span<Place> places = allocate<Place>(chosen_.size());
            for (size_t i = 0; i < chosen_.size(); i++) {
                CHECK_FOR_INTERRUPTS();
                places[i] = {shape_.hash(keys_[chosen_[i]], MyStartTimestamp), i};
            }
            sort_by_hash(places, 64);
            return places;
        });
    return by_hash_;
}

std::optional<size_t> PendingKeys::find(Key key) {
    const auto is_at = [&](size_t index) { return shape_.equal(key, keys_[chosen_[index]]); };
    if (next_ < chosen_.size() && is_at(next_))
        return next_++;
    for (const Place &place : std::ranges::equal_range(
             by_hash(), shape_.hash(key, MyStartTimestamp), {}, &Place::hashed))
        if (is_at(place.index)) {
            next_ = place.index + 1;
            return place.index;
        }
    return std::nullopt;
}

void PendingKeys::refuse_claim_of_any(const Subject &stream, Keys keys) {
    for (PendingKeys *call = innermost_; call != nullptr; call = call->outer_)
        for (size_t i = 0; call->log_ == stream.relation && i < keys.size(); i++) {
            CHECK_FOR_INTERRUPTS();
            if (call->find(keys[i]))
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
