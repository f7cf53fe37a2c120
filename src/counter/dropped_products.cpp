#include "counter/dropped_products.h"

namespace advisory_ingest {

namespace {

void lock_drops(const Counter &counter, LOCKMODE mode) {
    const LockId lock{LockKind::counter_shard, counter.subject.relation, PG_UINT32_MAX - 1};
    if (counter.bounded && locks::acquire(lock, mode) == LOCKACQUIRE_OK)
        locks::count_kept(1);
}

std::span<const KeyStatus> drops_of(Ledger &ledger, Keys takes) {
    const Keys products = Keys::make(takes.size(), 1);
    for (size_t i = 0; i < takes.size(); i++)
        products[i][0] = takes[i][0];
    return ledger.peek(products);
}

// The second keys of those takes whose products have been dropped.
Keys second_keys(Keys takes, std::span<const KeyStatus> drops) {
    const Keys keys = takes.those([&](size_t i) { return drops[i].was_known; });
    for (size_t i = 0; i < keys.size(); i++)
        keys[i].back() = CharGetDatum(static_cast<char>(RequestKind::take_after_drop));
    return keys;
}

} // namespace

void hold_off_drops(const Counter &counter) {
    lock_drops(counter, ShareLock);
}

void hold_off_deposits(const Counter &counter) {
    lock_drops(counter, ExclusiveLock);
}

void note_drops(const Counter &counter, std::span<Datum> products) {
    if (!counter.bounded || products.empty())
        return;
    const std::span<int64> marks = allocate<int64>(products.size());
    // A negative one would be a deadline.
    std::ranges::fill(marks, static_cast<int64>(pg_prng_uint64(&pg_global_prng_state) >> 1));
    Ledger ledger(counter.storage(), counter.subject, counter.retention);
    ledger.put({products, 1}, marks);
    ledger.close();
}

void note_takes(Ledger &ledger, Keys takes) {
    const std::span<const KeyStatus> drops = drops_of(ledger, takes);
    Vector<int64> marks;
    for (const KeyStatus &drop : drops)
        if (drop.was_known)
            marks.push_back(drop.mark);
    if (!marks.empty())
        ledger.put(second_keys(takes, drops), marks);
}

bool was_dropped_since(ShardTable &table, Ledger &ledger, Keys take) {
    const std::span<const KeyStatus> drops = drops_of(ledger, take);
    if (drops[0].was_known) {
        const KeyStatus seen_by_take = ledger.peek(second_keys(take, drops))[0];
        return !seen_by_take.was_known || seen_by_take.mark != drops[0].mark;
    }
    // Every take leaves a row. The drops of 0.1.0 left no key.
    table.look_again();
    return !table.has_shards(take[0][0]);
}

} // namespace advisory_ingest
