// What the partition map knows of each partition: a list of pages among those of its hash index.
#pragma once

#include "hash_index/index_pages.h"

namespace advisory_ingest {

// Stands for everything on which a partition's entries depend; see partition_map.h.
enum class Identity : uint64 { none = 0 };

struct MapRecord {
    BlockNumber block = 0; // 0 if there is no record
    Oid trigger = InvalidOid;
    Identity identity = Identity::none;
    uint32 generation = 0; // entries of earlier ones are garbage
    bool is_complete = false;

    Entry entry_for(Hash hash) const;
    static BlockNumber block_of(const Entry &entry);
    bool outdates(const Entry &entry) const;
};

// Every change to a MapRecord advances the epoch on the metapage, at the same moment. The caller of
// all but list(), retire() and count() holds the lock of the map's upkeep.
class MapRecords {
public:
    explicit MapRecords(IndexPages pages) : pages_(pages) {}

    // Appends the records, which are at least as new as that copy of the metapage.
    void list(const MetaPage &meta, Vector<MapRecord> &records) const;

    // Gives the trigger a record with no identity: the one at that block, or a new one for 0.
    void assign(BlockNumber block, Oid trigger) const;
    // Takes a record's identity, and so makes garbage of its entries.
    void retire(BlockNumber block) const;

    struct Progress {
        MapRecord record;
        IndexTuple last_read; // of the partition's B-tree; null at the start
    };
    // Starts a new generation unless the record has that identity.
    Progress resume(BlockNumber block, Identity identity) const;
    // A null entry completes the record. Does nothing if its generation has ended.
    void advance(const Progress &progress) const;
    // Adds to the number of entries in the record's generation, and returns it.
    uint64 count(BlockNumber block, uint64 added) const;

private:
    struct RecordPage;
    template <typename Change>
    void change(BlockNumber block, Change change) const;
    void restart(RecordPage &page, Identity identity) const;

    IndexPages pages_;
};

} // namespace advisory_ingest
