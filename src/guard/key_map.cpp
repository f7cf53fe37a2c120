#include "guard/key_map.h"

#include "ledger/storage.h"
#include "server/catalog.h"

namespace advisory_ingest::guard {

namespace {

// A step costs about as much as the probes that have called for it, and takes about a millisecond.
constexpr size_t probes_per_step = 1024;
constexpr size_t entries_per_step = 8192;
// Counting each entry would have all of a partition's writers queue for its record.
constexpr Hash entries_per_count = 64;

uint64 mix(uint64 seed, std::initializer_list<uint64> facts) {
    return hash_of({reinterpret_cast<const char *>(facts.begin()), facts.size() * sizeof(uint64)},
                   seed);
}

// Changes when the index is replaced or rebuilt, or has been invalid.
uint64 version_of_index(Oid index) {
    HeapTuple state = catalog_row(INDEXRELID, index);
    HeapTuple storage = catalog_row(RELOID, index);
    const uint64 version =
        mix(index, {HeapTupleHeaderGetRawXmin(state->t_data),
                    reinterpret_cast<Form_pg_class>(GETSTRUCT(storage))->relfilenode});
    ReleaseSysCache(storage);
    ReleaseSysCache(state);
    return version;
}

Oid find_map(Dependencies &dependencies) {
    const Oid map = get_relname_relid("key_map_idx", get_namespace_oid(storage_schema, false));
    // To write on without it would leave its records complete and wrong.
    if (!OidIsValid(map))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index \"%s.key_map_idx\" does not exist", storage_schema));
    dependencies.add(map);
    return map;
}

} // namespace

KeyMap::KeyMap(Dependencies &dependencies, const Definition &guard, Keys keys,
               std::span<Leaf *const> leaves)
    : dependencies_(&dependencies), map_(find_map(dependencies)), keys_(keys), leaves_(leaves),
      partitions_(allocate<Partition>(leaves.size())),
      by_trigger_(allocate<Partition *>(leaves.size())) {
    dependencies.add(TriggerRelationId);
    const std::optional<KeyShape> shape = keys.rules->shape();
    uint64 common = 0;
    if (shape) {
        for (const Oid row_type : shape->row_types())
            dependencies.add(row_type, AccessShareLock);
        common = mix(keys.seed, {shape->hashing_version(), version_of_index(keys.index)});
    }
    std::ranges::transform(leaves, partitions_.begin(), [&](Leaf *leaf) {
        const auto [trigger, version] = guard.triggers_on(leaf->table());
        return Partition{leaf, trigger,
                         shape && version
                             ? Identity{mix(common, {*version, version_of_index(leaf->index())})}
                             : Identity::none};
    });
    std::ranges::sort(partitions_, {}, [](const Partition &each) { return each.leaf->table(); });
    std::ranges::transform(partitions_, by_trigger_.begin(), [](Partition &each) { return &each; });
    std::ranges::sort(by_trigger_, {}, &Partition::trigger);

    records_.reserve(1);
    mapped_.reserve(1);
    unmapped_.reserve(leaves.size());
}

KeyMap::Partition *KeyMap::partition_of(Oid leaf) {
    const auto found = std::ranges::lower_bound(
        partitions_, leaf, {}, [](const Partition &each) { return each.leaf->table(); });
    if (found == partitions_.end() || found->leaf->table() != leaf)
        elog(ERROR, "relation %u is not a partition of the guarded table", leaf);
    return &*found;
}

const MapRecord *KeyMap::record_at(BlockNumber block) const {
    const MapRecord *found =
        std::ranges::lower_bound(records_, block, std::ranges::greater(), &MapRecord::block);
    return found != records_.end() && found->block == block ? found : nullptr;
}

Hash KeyMap::hash_for(uint64 key_hash) const {
    return shorten_hash(mix(meta_.seed, {key_hash, keys_.index}));
}

// Reads the records again if they have changed, and tells whether they had.
bool KeyMap::catch_up(Relation map) {
    const IndexPages pages(map);
    const MetaPage meta = pages.read_meta();
    if (meta.kind == meta_.kind && meta.seed == meta_.seed &&
        meta.custom_epoch == meta_.custom_epoch) {
        meta_ = meta;
        return false;
    }

    // An error from here on leaves a view that is read again before any use.
    meta_ = {};
    records_.clear();
    if (meta.is_started_from(source))
        MapRecords(pages).list(meta, records_);

    for (Partition &partition : partitions_)
        partition.record = {};
    mapped_.clear();
    for (const MapRecord &record : records_) {
        const auto found =
            std::ranges::lower_bound(by_trigger_, record.trigger, {}, &Partition::trigger);
        const bool is_ours = found != by_trigger_.end() && (*found)->trigger == record.trigger;
        if (is_ours)
            (*found)->record = record;
        mapped_.push_back(is_ours && (*found)->is_mapped() ? *found : nullptr);
    }
    unmapped_.clear();
    for (const Partition &partition : partitions_)
        if (!partition.is_mapped())
            unmapped_.push_back(partition.leaf);
    wanting_ = std::ranges::count_if(partitions_, &Partition::wants_filling);
    meta_ = meta;
    return true;
}

void KeyMap::find(Relation map, Hash hash, Vector<Entry> &found) const {
    const Entry wanted = MapRecord{}.entry_for(hash);
    if (meta_.is_started_from(source))
        HashIndex(map, meta_).find<Entry>({&wanted, 1}, found, [](size_t) {});
}

void KeyMap::add(Relation map, std::span<const Entry> entries) const {
    HashIndex(map, meta_).add(entries, [&](const Group &full) {
        full.remove_if([&](const Entry &entry) {
            const MapRecord *record = record_at(MapRecord::block_of(entry));
            return record != nullptr && record->outdates(entry);
        });
    });
}

KeyMap::Candidates KeyMap::candidates(uint64 key_hash) {
    // A standby has no unlogged pages, and a reader need not wait for a REINDEX of them.
    if (RecoveryInProgress() || !ConditionalLockRelationOid(map_, RowExclusiveLock) ||
        dependencies_->is_stale())
        return {leaves_, 0};

    Relation map = index_open(map_, NoLock);
    if (probes_until_step_ == 0) {
        try_step(map, entries_per_step);
        probes_until_step_ = probes_per_step;
    }
    // A record that is unchanged after the search had all of its entries during it.
    Vector<Entry> entries;
    do {
        entries.clear();
        find(map, hash_for(key_hash), entries);
    } while (catch_up(map));
    index_close(map, NoLock);
    probes_until_step_ -= std::min(probes_until_step_, wanting_);

    Vector<Leaf *> leaves;
    for (const Entry &entry : entries) {
        const MapRecord *record = record_at(MapRecord::block_of(entry));
        const Partition *partition =
            record != nullptr ? mapped_[record - records_.begin()] : nullptr;
        if (partition != nullptr && entry == record->entry_for(entry.hash()) &&
            std::ranges::count(leaves, partition->leaf) == 0)
            leaves.push_back(partition->leaf);
    }
    const size_t likely = leaves.size();
    for (Leaf *leaf : unmapped_)
        leaves.push_back(leaf);
    return {leaves, likely};
}

void KeyMap::note_stored(Oid leaf, uint64 key_hash) {
    Relation map = index_open(map_, NoLock);
    catch_up(map);
    const Partition &partition = *partition_of(leaf);
    const MapRecord &record = partition.record;
    if (record.identity != Identity::none && record.identity != partition.identity) {
        MapRecords(IndexPages(map)).retire(record.block);
    } else if (record.identity != Identity::none) {
        const Entry entry = record.entry_for(hash_for(key_hash));
        // A key that comes and goes must not pile up entries.
        Vector<Entry> known;
        find(map, entry.hash(), known);
        if (std::ranges::count(known, entry) == 0) {
            add(map, {&entry, 1});
            if (entry.hash() % entries_per_count == 0)
                count_entries(map, partition, entries_per_count);
        }
    }
    index_close(map, NoLock);
}

// Most of the entries are stale once the B-tree has no room for half of them.
void KeyMap::count_entries(Relation map, const Partition &partition, uint64 added) const {
    const MapRecords records{IndexPages(map)};
    const uint64 entries = records.count(partition.record.block, added);
    if (entries < entries_per_step || !partition.leaf->try_lock() || dependencies_->is_stale())
        return;
    Relation index = index_open(partition.leaf->index(), NoLock);
    if (entries / 2 > uint64{RelationGetNumberOfBlocks(index)} * MaxIndexTuplesPerPage)
        records.retire(partition.record.block);
    index_close(index, NoLock);
}

} // namespace advisory_ingest::guard
