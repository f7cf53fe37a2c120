// Filling the partition map from the partitions' B-trees.
#include "btree/leaves.h"
#include "locking/locks.h"
#include "partition_map/partition_map.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

LockId upkeep_lock(Oid map) {
    return {LockKind::key_map, map};
}

// One that an open transaction is creating counts too.
bool trigger_exists(Oid trigger) {
    SnapshotData dirty{};
    InitDirtySnapshot(dirty);
    return !trigger_row(trigger, &dirty).all().empty();
}

} // namespace

// Partitions and guards go without a word to the map, so their records are collected here.
void PartitionMap::assign_records(Relation map) const {
    const auto lacks_record = [](const Member &member) {
        return member.wants_filling() && member.record.block == 0;
    };
    if (std::ranges::none_of(members_, lacks_record))
        return;

    const MapRecords records{IndexPages(map)};
    Vector<BlockNumber> unused;
    for (const MapRecord &record : records_) {
        CHECK_FOR_INTERRUPTS();
        if (member_with(record.trigger) != nullptr || trigger_exists(record.trigger))
            continue;
        if (record.identity != Identity::none)
            records.retire(record.block);
        unused.push_back(record.block);
    }
    size_t reused = 0;
    for (const Member &member : members_) {
        CHECK_FOR_INTERRUPTS();
        if (lacks_record(member))
            records.assign(reused < unused.size() ? unused[reused++] : 0, member.trigger);
    }
}

// Returns how much of the budget it has used.
size_t PartitionMap::fill(const Keys &keys, Relation map, const Member &member,
                          size_t budget) const {
    const MapRecords records{IndexPages(map)};
    MapRecords::Progress progress = records.resume(member.record.block, member.identity);

    Relation index = index_open(member.index, NoLock);
    Vector<uint64> hashes;
    progress.last_read =
        hash_next_keys(index, progress.last_read, *keys.rules, keys.seed, budget, hashes);
    index_close(index, NoLock);

    std::span<Entry> entries = allocate<Entry>(hashes.size());
    std::ranges::transform(hashes, entries.begin(),
                           [&](uint64 hash) { return progress.record.entry_for(hash_for(hash)); });
    sort_by_hash(entries);
    entries = entries.first(entries.size() - std::ranges::unique(entries).size());
    add(map, entries);
    records.count(progress.record.block, entries.size());
    records.advance(progress);
    // Even an empty partition costs about as much as a page.
    return std::max<size_t>(hashes.size(), MaxIndexTuplesPerPage);
}

void PartitionMap::try_step(const Keys &keys, Relation map, size_t budget) {
    catch_up(keys, map);
    if (wanting_ == 0 || locks::try_acquire(upkeep_lock(keys.map)) == LOCKACQUIRE_NOT_AVAIL)
        return;
    in_scratch([&] {
        if (HashIndex index(map); !index.is_started_from(source))
            index.start_over(source);
        catch_up(keys, map);
        assign_records(map);
        catch_up(keys, map);
        size_t used = 0;
        for (const Member &member : copy_of<Member>(members_)) {
            if (used >= budget || !member.wants_filling() || member.record.block == 0 ||
                !ConditionalLockRelationOid(member.index, AccessShareLock))
                continue;
            if (partitions_->current().number == list_number_)
                used += fill(keys, map, member, budget - used);
            UnlockRelationOid(member.index, AccessShareLock);
        }
    });
    locks::release(upkeep_lock(keys.map));
    catch_up(keys, map);
}

size_t PartitionMap::fill_all(const Keys &keys) {
    constexpr size_t budget = 1 << 18;
    Relation map = index_open(keys.map, NoLock);
    for (catch_up(keys, map); wanting_ > 0;) {
        CHECK_FOR_INTERRUPTS();
        const Oid next = std::ranges::find_if(members_, &Member::wants_filling)->index;
        LockRelationOid(next, AccessShareLock);
        locks::acquire(upkeep_lock(keys.map));
        try_step(keys, map, budget);
        locks::release(upkeep_lock(keys.map));
        UnlockRelationOid(next, AccessShareLock);
    }
    index_close(map, NoLock);
    return unmapped_.size();
}

} // namespace advisory_ingest
