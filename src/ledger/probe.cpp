#include "ledger/probe.h"

namespace advisory_ingest {

namespace {

using State = LogReader::State;

// Skips the entries of lower hashes, and returns those of this one.
std::span<const Entry> entries_for(Hash hash, std::span<const Entry> &rest) {
    while (!rest.empty() && rest.front().hash() < hash)
        rest = rest.subspan(1);
    size_t count = 0;
    while (count < rest.size() && rest[count].hash() == hash)
        count++;
    return rest.first(count);
}

} // namespace

std::span<HashedKey> hash_and_sort(Keys keys, const LedgerIndex &index) {
    const std::span<HashedKey> hashed = allocate<HashedKey>(keys.size());
    for (uint32 input = 0; input < hashed.size(); input++) {
        CHECK_FOR_INTERRUPTS();
        hashed[input] = {index.hash(keys[input]), input};
    }
    sort_by_hash(hashed);
    return hashed;
}

Probe::Probe(LedgerIndex &index, Keys keys, std::span<const HashedKey> wanted)
    : index_(index), keys_(keys), wanted_(wanted), reader_(index.log(), index.shape()),
      latest_(allocate_zeroed<std::optional<Appearance>>(wanted.size())) {
    hashes_.reserve(wanted.size());
    for (const HashedKey &key : wanted) {
        if (hashes_.empty() || hashes_.back() != key.hash())
            hashes_.push_back(key.hash());
        ranks_.add(rank_of(index.shape(), keys[key.input]));
    }
}

Probe Probe::of_row(LedgerIndex &index, LogReader &row) {
    const Keys keys = row.keys();
    Probe probe(index, keys, hash_and_sort(keys, index));
    probe.run();
    return probe;
}

// The log is read after the index: comparing keys can run any code, so it needs to be free of
// buffer locks.
TransactionId Probe::run() {
    index_.find(hashes_, ranks_, hits_);
    confirm_hits();
    // A row that is gone may have gone just now, with others that were read before it, and for a
    // new one whose entries are there by now. So look again until two looks agree.
    for (Hits before; stale_entries_ > 0;) {
        std::swap(before, hits_);
        const size_t stale_before = stale_entries_;
        index_.find(hashes_, ranks_, hits_);
        confirm_hits();
        if (stale_entries_ == stale_before && std::ranges::equal(before.in_tail, hits_.in_tail) &&
            std::ranges::equal(before.in_runs, hits_.in_runs))
            break;
    }
    return doubtful_writer_;
}

void Probe::confirm_hits() {
    constexpr size_t tolerated_dead_entries = 32;
    doubtful_writer_ = InvalidTransactionId;
    stale_entries_ = 0;
    std::ranges::fill(latest_, std::nullopt);
    std::span<const Entry> in_tail = hits_.in_tail;
    std::span<const Entry> in_runs = hits_.in_runs;
    for (size_t i = 0; i < wanted_.size() && !(in_tail.empty() && in_runs.empty()); i++) {
        const HashedKey &key = wanted_[i];
        confirm(key, entries_for(key.hash(), in_runs), latest_[i]);
        // Otherwise a key that fails over and over would get slower each time, until the next
        // vacuum.
        if (confirm(key, entries_for(key.hash(), in_tail), latest_[i]) > tolerated_dead_entries)
            remove_dead_entries(key.hash());
    }
    reader_.release();
}

// Returns how many of the entries lead to no row.
size_t Probe::confirm(const HashedKey &key, std::span<const Entry> entries,
                      std::optional<Appearance> &latest) {
    size_t dead_entries = 0;
    for (const Entry &entry : entries) {
        CHECK_FOR_INTERRUPTS();
        const State state = reader_.visit(entry.row());
        if (state == State::removed)
            continue;
        // If its writer rolls back, a toasted key can vanish while we read it; the hash must do.
        const bool unreadable = state == State::in_doubt && reader_.has_external_keys();
        // A stale entry can point at a slot that now holds a different row.
        if (state == State::gone ||
            (!unreadable &&
             (entry.position() >= reader_.key_count() ||
              !index_.shape().equal(reader_.key(entry.position()), keys_[key.input])))) {
            stale_entries_++;
            dead_entries += state == State::gone ? 1 : 0;
            continue;
        }

        if (state == State::in_doubt) {
            doubtful_writer_ = reader_.writer();
            continue;
        }
        const TimestampTz time = reader_.claimed_at();
        const TimestampTz oldest = latest ? std::min(time, latest->oldest_claimed_at) : time;
        const uint32 appearances = latest ? latest->appearances + 1 : 1;
        if (!latest || time > latest->claimed_at)
            latest = {time,
                      oldest,
                      appearances,
                      reader_.writer(),
                      state == State::own,
                      reader_.is_tombstone(),
                      reader_.mark(entry.position())};
        latest->oldest_claimed_at = oldest;
        latest->appearances = appearances;
    }
    return dead_entries;
}

// Rows are judged again under the group's lock. If a slot is reused, its new entry comes after
// that.
void Probe::remove_dead_entries(Hash hash) {
    index_.tail().remove_if(hash, [&](const Entry &entry) {
        return entry.hash() == hash && reader_.visit(entry.row()) == State::gone;
    });
}

} // namespace advisory_ingest
