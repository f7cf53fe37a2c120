// The partition map: which partitions may hold a key, so that a guard need not probe them all.
//
// It is one unlogged hash index for all guards of a database, of the kind that a ledger has. An
// entry leads from a key's hash to a partition's record. The B-trees remain the truth: an entry
// only asks for a probe, and a partition is passed over only while its record is complete and has
// the partition's present identity. A crash, a restore or a failover leaves no records, and so
// costs time and nothing else.
//
// Such a record has an entry for every row, because of two rules.
//
// - Whoever stores a new key reads the record afterwards, and adds an entry under its generation,
//   before releasing the key's lock or checking the row again.
// - A generation is started first, and the B-tree read into it afterwards. So a row is stored
//   either before that reading, or after the start and then sees it.
//
// Rows can also arrive with no trigger firing, but only by a change to the catalogs. The identity
// is a hash of the versions of the guard's triggers, of the index and of its hashing, so each such
// change gives the partition another. A writer who disagrees with a record's identity retires it.
//
// A backend reads a step of a B-tree once it has often had to probe unmapped partitions. Entries
// are never removed singly. A record with more than its B-tree could hold is retired and filled
// anew, and what earlier generations left is dropped from a group of entries when that fills up.
#pragma once

#include "catalog/partitions.h"
#include "hash_index/hash_index.h"
#include "keys/index_key.h"
#include "partition_map/map_records.h"
#include "server/cache.h"

namespace advisory_ingest {

// One guard's view of the map.
class PartitionMap {
public:
    struct Keys {
        const KeyRules *rules;
        uint64 seed; // of the hashes that callers pass
        Oid map = InvalidOid;
        uint64 hashing_version = 0; // 0 if the keys cannot be mapped

        void use_map(Dependencies &dependencies);
    };
    explicit PartitionMap(Partitions &partitions) : partitions_(&partitions) {}

    struct Candidates {
        std::span<const Partition> partitions; // a copy
        size_t likely = 0; // so many at the front have an entry; the others are not in the map
        uint64 list_number = 0;
    };
    // All partitions if there is no map. Waits for nothing, and takes a step of upkeep if one is
    // due.
    Candidates candidates(const Keys &keys, uint64 key_hash);

    // These need RowExclusiveLock on the map, and the first a lock on the index.
    void note_stored(const Keys &keys, Oid table, Oid index, uint64 key_hash);
    // Waits for its locks. Returns the number of partitions that cannot be mapped.
    size_t fill_all(const Keys &keys);
    // Those that every probe visits.
    size_t count_unmapped(const Keys &keys);

private:
    struct Member : Partition {
        Identity identity;
        MapRecord record = {};

        bool is_mapped() const {
            return identity != Identity::none && record.identity == identity && record.is_complete;
        }
        bool wants_filling() const { return identity != Identity::none && !is_mapped(); }
    };

    static constexpr IndexSource source{PG_MAJORVERSION_NUM, InvalidOid};

    Member *member_with(Oid trigger) const;
    const MapRecord *record_at(BlockNumber block) const;
    Hash hash_for(uint64 key_hash) const;

    bool catch_up(const Keys &keys, Relation map);
    void find(Relation map, Hash hash, Vector<Entry> &found) const;
    void add(Relation map, std::span<const Entry> entries) const;
    static void count_entries(Relation map, const Member &member);

    // In upkeep.cpp.
    void try_step(const Keys &keys, Relation map, size_t budget);
    void assign_records(Relation map) const;
    size_t fill(const Keys &keys, Relation map, const Member &member, size_t budget) const;

    Partitions *partitions_;
    MemoryContext context_ = create_scratch_context();

    // What follows was matched for these.
    Oid map_file_ = InvalidOid;
    MetaPage meta_{};
    uint64 list_number_ = 0;
    uint64 hashing_version_ = 0;

    Vector<Member> members_;    // by trigger
    Vector<MapRecord> records_; // of all guards, from the last block to the first
    Vector<Partition> unmapped_;
    size_t wanting_ = 0;

    // Spares note_stored() a search. If it is out of date, an entry is repeated, which does no
    // harm.
    std::optional<uint64> last_new_key_;

    // Starts out due, so that short connections do their share.
    size_t probes_until_step_ = 0;
};

} // namespace advisory_ingest
