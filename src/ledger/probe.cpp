#include "ledger/probe.h"

namespace advisory_ingest {

using State = LogReader::State;

std::span<HashedKey> hash_and_sort(KeyShape shape, Keys keys, const HashIndex &index) {
    const std::span<HashedKey> hashed = allocate<HashedKey>(keys.size());
    for (uint32 input = 0; input < hashed.size(); input++) {
        CHECK_FOR_INTERRUPTS();
        hashed[input] = {shorten_hash(shape.hash(keys[input], index.meta().seed)), input};
    }
    sort_by_hash(hashed);
    return hashed;
}

Probe::Probe(Relation log, KeyShape shape, const HashIndex &index, Keys keys,
             std::span<const HashedKey> wanted)
    : shape_(shape), index_(index), keys_(keys), wanted_(wanted), reader_(log, shape),
      found_ends_(allocate<size_t>(wanted.size())),
      latest_(allocate<std::optional<Generation>>(wanted.size())) {}

TransactionId Probe::run() {
    doubtful_writer_ = InvalidTransactionId;
    found_.clear();
    // The log is read afterwards: comparing keys can run any code, so it needs to be free of buffer
    // locks.
    index_.find(wanted_, found_, [&](size_t i) { found_ends_[i] = found_.size(); });
    for (size_t i = 0, start = 0; i < wanted_.size(); i++) {
        if (i > 0 && starts_run(wanted_, i))
            start = found_ends_[i - 1];
        latest_[i] = confirm(wanted_[i], {found_.data() + start, found_ends_[i] - start});
    }
    reader_.release();
    return doubtful_writer_;
}

std::optional<Generation> Probe::confirm(const HashedKey &key, std::span<const Entry> entries) {
    std::optional<Generation> latest;
    size_t dead_entries = 0;
    for (const Entry &entry : entries) {
        CHECK_FOR_INTERRUPTS();
        const State state = reader_.visit(entry.row());
        if (state == State::gone || state == State::removed) {
            dead_entries += state == State::gone ? 1 : 0;
            continue;
        }
        // If its writer rolls back, a toasted key can vanish while we read it; the hash must do.
        const bool unreadable = state == State::in_doubt && reader_.has_external_keys();
        // A stale entry can point at a slot that now holds a different row.
        if (!unreadable && (entry.position() >= reader_.key_count() ||
                            !shape_.equal(reader_.key(entry.position()), keys_[key.input])))
            continue;

        if (state == State::in_doubt) {
            doubtful_writer_ = reader_.writer();
            continue;
        }
        const TimestampTz time = reader_.claimed_at();
        const TimestampTz oldest = latest ? std::min(time, latest->oldest_claimed_at) : time;
        if (!latest || time > latest->claimed_at)
            latest = {time,
                      oldest,
                      reader_.writer(),
                      state == State::own,
                      reader_.is_tombstone(),
                      reader_.mark(entry.position())};
        latest->oldest_claimed_at = oldest;
    }

    // Otherwise a key that fails over and over would get slower each time, until the next vacuum.
    constexpr size_t tolerated_dead_entries = 32;
    if (dead_entries > tolerated_dead_entries)
        remove_dead_entries(key.hash());
    return latest;
}

// Rows are judged again under the group's lock. If a slot is reused, its new entry comes after
// that.
void Probe::remove_dead_entries(Hash hash) {
    const Group group = index_.lock_group(hash, exclusive);
    group.remove_if([&](const Entry &entry) {
        return entry.hash() == hash && reader_.visit(entry.row()) == State::gone;
    });
    group.release();
}

} // namespace advisory_ingest
