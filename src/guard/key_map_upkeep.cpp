// Filling the key map from the partitions' B-trees.
#include "engine/locks.h"
#include "guard/btree_walk.h"
#include "guard/key_map.h"
#include "server/catalog.h"

namespace advisory_ingest::guard {

namespace {

LockId upkeep_lock(Oid map) {
    return {LockKind::key_map, map};
}

// One that an open transaction is creating counts too.
bool trigger_exists(Oid trigger) {
    SnapshotData dirty{};
    InitDirtySnapshot(dirty);
    bool exists = false;
    CatalogRows{TriggerRelationId, TriggerOidIndexId, Anum_pg_trigger_oid, trigger, &dirty}
        .for_each([&](HeapTuple, TupleDesc) { exists = true; });
    return exists;
}

} // namespace

// Partitions and guards go without a word to the map, so their records are collected here.
void KeyMap::assign_records(Relation map) {
    const auto lacks_record = [](const Partition &partition) {
        return partition.wants_filling() && partition.record.block == 0;
    };
    if (std::ranges::none_of(partitions_, lacks_record))
        return;

    const MapRecords records{IndexPages(map)};
    Vector<BlockNumber> unused;
    for (const MapRecord &record : records_) {
        CHECK_FOR_INTERRUPTS();
        if (trigger_exists(record.trigger))
            continue;
        if (record.identity != Identity::none)
            records.retire(record.block);
        unused.push_back(record.block);
    }
    size_t reused = 0;
    for (const Partition &partition : partitions_) {
        CHECK_FOR_INTERRUPTS();
        if (lacks_record(partition))
            records.assign(reused < unused.size() ? unused[reused++] : 0, partition.trigger);
    }
    catch_up(map);
}

// Returns how much of the budget it has used.
size_t KeyMap::fill(Relation map, const Partition &partition, size_t budget) const {
    const MapRecords records{IndexPages(map)};
    MapRecords::Progress progress = records.resume(partition.record.block, partition.identity);

    Relation index = index_open(partition.leaf->index(), NoLock);
    Vector<uint64> hashes;
    progress.last_read =
        hash_next_keys(index, progress.last_read, *keys_.rules, keys_.seed, budget, hashes);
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

void KeyMap::try_step(Relation map, size_t budget) {
    catch_up(map);
    if (wanting_ == 0 || locks::try_acquire(upkeep_lock(map_)) == LOCKACQUIRE_NOT_AVAIL)
        return;
    MemoryContext scratch = create_scratch_context();
    in_context(scratch, [&] {
        if (HashIndex index(map); !index.is_started_from(source))
            index.start_over(source);
        catch_up(map);
        assign_records(map);
        size_t used = 0;
        for (const Partition &partition : partitions_)
            if (used < budget && partition.wants_filling() && partition.record.block != 0 &&
                partition.leaf->try_lock() && !dependencies_->is_stale())
                used += fill(map, partition, budget - used);
    });
    MemoryContextDelete(scratch);
    locks::release(upkeep_lock(map_));
    catch_up(map);
}

bool KeyMap::fill_some() {
    constexpr size_t budget = 1 << 18;
    Relation map = index_open(map_, NoLock);
    catch_up(map);
    const auto next = std::ranges::find_if(partitions_, &Partition::wants_filling);
    if (next != partitions_.end()) {
        next->leaf->lock();
        locks::acquire(upkeep_lock(map_));
        try_step(map, budget);
        locks::release(upkeep_lock(map_));
    }
    index_close(map, NoLock);
    return next != partitions_.end();
}

} // namespace advisory_ingest::guard
