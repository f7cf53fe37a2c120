// The key map: which partitions may hold a key, so that a guard need not probe them all.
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
//   before releasing the key's lock or giving the row's verdict.
// - A generation is started first, and the B-tree read into it afterwards. So a row is stored
//   either before that reading, or after the start and then sees it.
//
// Rows can also arrive with no trigger firing, but only by a change to the catalogs. The identity
// is a hash of the versions of the guard's triggers, of the index and of its hashing, so each such
// change gives the partition another. A writer who disagrees with a record's identity retires it.
//
// The reading is done in steps, by those who have paid for its absence in probes. Entries are never
// removed singly. A record with more than its B-tree could hold is retired and filled anew, and
// what earlier generations left is dropped from a group of entries when that fills up.
#pragma once

#include "guard/definition.h"
#include "guard/leaf.h"
#include "guard/map_records.h"
#include "hash_index/hash_index.h"
#include "server/cache.h"

namespace advisory_ingest::guard {

// One guard's view of the map. Lives in a cached object.
class KeyMap {
public:
    struct Keys {
        Oid index; // the partitioned one
        const KeyRules *rules;
        uint64 seed; // of the hashes that callers pass
    };
    // The leaves are locked.
    KeyMap(Dependencies &dependencies, const Definition &guard, Keys keys,
           std::span<Leaf *const> leaves);

    struct Candidates {
        std::span<Leaf *const> leaves;
        size_t likely; // so many at the front have an entry; the map knows nothing of the others
    };
    // Waits for nothing, and takes a step of upkeep if one is due.
    Candidates candidates(uint64 key_hash);
    // These need RowExclusiveLock on relation().
    void note_stored(Oid leaf, uint64 key_hash);
    // Takes a long step of upkeep, waiting for its locks. False if there was nothing to do.
    bool fill_some();

    Oid relation() const { return map_; }
    size_t unmapped_count() const { return unmapped_.size(); }

private:
    struct Partition {
        Leaf *leaf;
        Oid trigger;
        Identity identity;
        MapRecord record = {};

        bool is_mapped() const {
            return identity != Identity::none && record.identity == identity && record.is_complete;
        }
        bool wants_filling() const { return identity != Identity::none && !is_mapped(); }
    };

    static constexpr IndexSource source{PG_MAJORVERSION_NUM, InvalidOid};

    Partition *partition_of(Oid leaf);
    const MapRecord *record_at(BlockNumber block) const;
    Hash hash_for(uint64 key_hash) const;

    bool catch_up(Relation map);
    void find(Relation map, Hash hash, Vector<Entry> &found) const;
    void add(Relation map, std::span<const Entry> entries) const;
    void count_entries(Relation map, const Partition &partition, uint64 added) const;

    // Upkeep, in key_map_upkeep.cpp.
    void try_step(Relation map, size_t budget);
    void assign_records(Relation map);
    size_t fill(Relation map, const Partition &partition, size_t budget) const;

    const Dependencies *dependencies_;
    Oid map_;
    Keys keys_;
    std::span<Leaf *const> leaves_;
    std::span<Partition> partitions_; // by table
    std::span<Partition *> by_trigger_;

    // As of the epoch in meta_.
    MetaPage meta_{};
    Vector<MapRecord> records_;  // of all guards, from the last block to the first
    Vector<Partition *> mapped_; // for each of those, or null
    Vector<Leaf *> unmapped_;
    size_t wanting_ = 0;

    // Starts out due, so that short connections do their share.
    size_t probes_until_step_ = 0;
};

} // namespace advisory_ingest::guard
