#include "partition_map/partition_map.h"

#include "server/catalog.h"

namespace advisory_ingest {

namespace {

// A step costs about as much as the probes that have called for it, and takes about a millisecond.
constexpr size_t probes_per_step = 1024;
constexpr size_t entries_per_step = 8192;
// Counting each entry would have all of a partition's writers queue for its record.
constexpr Hash entries_per_count = 64;

} // namespace

void PartitionMap::Keys::use_map(Dependencies &dependencies) {
    map = get_relname_relid("key_map_idx", get_namespace_oid("advisory_ingest", false));
    // To write on without it would leave its records complete and wrong.
    if (!OidIsValid(map))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("index \"advisory_ingest.key_map_idx\" does not exist"));
    dependencies.add(map);
    if (const std::optional<KeyShape> shape = rules->shape()) {
        for (const Oid row_type : shape->row_types())
            dependencies.add(row_type, AccessShareLock);
        hashing_version = mix(seed, {shape->hashing_version()});
    }
}

const MapRecord *PartitionMap::record_at(BlockNumber block) const {
    const MapRecord *found =
        std::ranges::lower_bound(records_, block, std::ranges::greater(), &MapRecord::block);
    return found != records_.end() && found->block == block ? found : nullptr;
}

Hash PartitionMap::hash_for(uint64 key_hash) const {
    return shorten_hash(mix(meta_.seed, {key_hash, partitions_->last().index}));
}

// Matches partitions and records again if either have changed, and tells whether they had.
bool PartitionMap::catch_up(const Keys &keys, Relation map) {
    const PartitionList &list = partitions_->current();
    const IndexPages pages(map);
    const MetaPage meta = pages.read_meta();
    map_file_ = compat::file_number(map);
    if (meta.kind == meta_.kind && meta.seed == meta_.seed &&
        meta.custom_epoch == meta_.custom_epoch && list.number == list_number_ &&
        keys.hashing_version == hashing_version_) {
        meta_ = meta;
        return false;
    }

    // An error from here on leaves a view that is read again before any use.
    meta_ = {};
    list_number_ = 0;
    records_ = {};
    members_ = {};
    unmapped_ = {};
    MemoryContextReset(context_);
    in_context(context_, [&] {
        if (meta.is_started_from(source))
            MapRecords(pages).list(meta, records_);
        for (const Partition &partition : list.partitions)
            members_.push_back(
                {partition, keys.hashing_version != 0 && partition.version != 0
                                ? Identity{mix(keys.hashing_version, {partition.version})}
                                : Identity::none});
        std::ranges::sort(members_, {}, &Member::trigger);
        for (const MapRecord &record : records_)
            if (Member *member = member_with(record.trigger))
                member->record = record;
        for (const Member &member : members_)
            if (!member.is_mapped())
                unmapped_.push_back(member);
    });
    wanting_ = std::ranges::count_if(members_, &Member::wants_filling);
    list_number_ = list.number;
    hashing_version_ = keys.hashing_version;
    meta_ = meta;
    return true;
}

PartitionMap::Member *PartitionMap::member_with(Oid trigger) const {
    Member *found = std::ranges::lower_bound(members_, trigger, {}, &Member::trigger);
    return found != members_.end() && found->trigger == trigger ? found : nullptr;
}

void PartitionMap::find(Relation map, Hash hash, Vector<Entry> &found) const {
    if (meta_.is_started_from(source))
        HashIndex(map, meta_).find({&hash, 1}, found);
}

void PartitionMap::add(Relation map, std::span<const Entry> entries) const {
    HashIndex(map, meta_).add(entries, [&](const Group &full) {
        full.remove_if([&](const Entry &entry) {
            const MapRecord *record = record_at(MapRecord::block_of(entry));
            return record != nullptr && record->outdates(entry);
        });
    });
}

PartitionMap::Candidates PartitionMap::candidates(const Keys &keys, uint64 key_hash) {
    // A standby has no unlogged pages, and a reader need not wait for a REINDEX of them.
    if (!OidIsValid(keys.map) || RecoveryInProgress() ||
        !ConditionalLockRelationOid(keys.map, RowExclusiveLock)) {
        const PartitionList &list = partitions_->current();
        return {copy_of<Partition>(list.partitions), 0, list.number};
    }

    Relation map = index_open(keys.map, NoLock);
    // A REINDEX has emptied it. The copy of the metapage would lead to pages that are gone.
    if (map_file_ != compat::file_number(map))
        catch_up(keys, map);
    if (probes_until_step_ == 0) {
        try_step(keys, map, entries_per_step);
        probes_until_step_ = probes_per_step;
    }
    // A record that is unchanged after the search had all of its entries during it.
    Vector<Entry> entries;
    do {
        entries.clear();
        find(map, hash_for(key_hash), entries);
    } while (catch_up(keys, map));
    index_close(map, NoLock);
    last_new_key_ = entries.empty() ? std::optional(key_hash) : std::nullopt;
    probes_until_step_ -= std::min(probes_until_step_, wanting_);

    Vector<Partition> found;
    for (const Entry &entry : entries) {
        const MapRecord *record = record_at(MapRecord::block_of(entry));
        const Member *member = record != nullptr ? member_with(record->trigger) : nullptr;
        if (member != nullptr && member->is_mapped() &&
            entry == member->record.entry_for(entry.hash()) &&
            !contains(found, member->table, &Partition::table))
            found.push_back(*member);
    }
    const size_t likely = found.size();
    for (const Partition &partition : unmapped_)
        found.push_back(partition);
    return {found, likely, list_number_};
}

size_t PartitionMap::count_unmapped(const Keys &keys) {
    if (RecoveryInProgress())
        return partitions_->current().partitions.size();
    Relation map = index_open(keys.map, AccessShareLock);
    catch_up(keys, map);
    index_close(map, AccessShareLock);
    return unmapped_.size();
}

void PartitionMap::note_stored(const Keys &keys, Oid table, Oid index, uint64 key_hash) {
    Relation map = index_open(keys.map, NoLock);
    catch_up(keys, map);
    const Partition *partition = partitions_->last().find(table);
    if (partition == nullptr)
        elog(ERROR, "relation %u is not a partition of the guarded table", table);
    const Member member = *member_with(partition->trigger);
    const MapRecord &record = member.record;
    if (record.identity == Identity::none) {
        // Whoever starts to fill it will read the row.
    } else if (record.identity != member.identity || member.index != index) {
        MapRecords(IndexPages(map)).retire(record.block);
    } else {
        const Entry entry = record.entry_for(hash_for(key_hash));
        // A key that comes and goes must not pile up entries.
        Vector<Entry> known;
        if (std::exchange(last_new_key_, std::nullopt) != key_hash)
            find(map, entry.hash(), known);
        if (!contains(known, entry)) {
            add(map, {&entry, 1});
            if (entry.hash() % entries_per_count == 0)
                count_entries(map, member);
        }
    }
    index_close(map, NoLock);
}

// Most of the entries are stale once the B-tree has no room for half of them.
void PartitionMap::count_entries(Relation map, const Member &member) {
    const MapRecords records{IndexPages(map)};
    const uint64 entries = records.count(member.record.block, entries_per_count);
    if (entries < entries_per_step)
        return;
    Relation index = index_open(member.index, NoLock);
    if (entries / 2 > uint64{RelationGetNumberOfBlocks(index)} * MaxIndexTuplesPerPage)
        records.retire(member.record.block);
    index_close(index, NoLock);
}

} // namespace advisory_ingest
