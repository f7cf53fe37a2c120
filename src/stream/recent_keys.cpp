#include "stream/recent_keys.h"

namespace advisory_ingest {

namespace {

// Small enough for the processor's cache.
constexpr size_t max_keys = 8192;
constexpr size_t max_bytes = size_t{4} << 20;
constexpr size_t slot_count = 4 * max_keys;

} // namespace

RecentKeys::RecentKeys(KeyShape shape)
    : shape_(shape), seed_(pg_prng_uint64(&pg_global_prng_state)),
      context_(create_scratch_context()),
      slots_(in_context(context_, [] { return allocate_zeroed<Slot>(slot_count); })) {}

// The key's slot, or else the free one that it would get.
RecentKeys::Slot &RecentKeys::slot_for(Key key, uint32 hash) const {
    for (size_t place = hash;; place++) {
        Slot &slot = slots_[place % slot_count];
        if (slot.key == nullptr || (slot.hash == hash && shape_.equal({slot.key, key.size()}, key)))
            return slot;
    }
}

void RecentKeys::remember(Slot &slot, Key key, uint32 hash) {
    slot = {in_context(context_, [&] { return shape_.copy(key); }).data(), hash, false};
    count_++;
    bytes_ += shape_.size(key);
}

// A key stays if it has repeated since the last time, as long as half of the room is left.
void RecentKeys::forget_single_keys() {
    const std::span<const Slot> old_slots = slots_;
    MemoryContext old_context = context_;
    context_ = in_context(MemoryContextGetParent(old_context), create_scratch_context);
    slots_ = in_context(context_, [] { return allocate_zeroed<Slot>(slot_count); });
    count_ = bytes_ = 0;
    for (const Slot &old : old_slots)
        if (old.has_repeated && count_ < max_keys / 2 && bytes_ < max_bytes / 2) {
            const Key key{old.key, shape_.width()};
            remember(slot_for(key, old.hash), key, old.hash);
        }
    MemoryContextDelete(old_context);
}

bool RecentKeys::is_repeat(Key key) {
    if (count_ >= max_keys || bytes_ >= max_bytes)
        forget_single_keys();
    const auto hash = static_cast<uint32>(shape_.hash(key, seed_));
    Slot &slot = slot_for(key, hash);
    if (slot.key != nullptr)
        return slot.has_repeated = true;
    remember(slot, key, hash);
    return false;
}

} // namespace advisory_ingest
