// The tables that hold an index's rows: the table's partitions, or the table itself if it has none.
//
// The list is read from the catalogs under one snapshot, and no partition is locked or opened for
// it. After a change, only the partitions that an invalidation names are read again. So neither
// locks nor memory grow with the number of partitions times the number of changes.
#pragma once

#include "catalog/guard_definition.h"

namespace advisory_ingest {

struct Partition {
    Oid table;
    Oid index;
    Oid trigger = InvalidOid; // the guard's first
    // Changes with any DDL through which a row could get round the guard's triggers. 0 unless they
    // fire for every row.
    uint64 version = 0;
    // Of an index that older snapshots cannot use.
    TransactionId builder = InvalidTransactionId;
    // DETACH CONCURRENTLY has begun: older transactions still use it, and newer ones do not see it.
    bool is_detaching = false;

    bool operator==(const Partition &) const = default;
};

struct PartitionList {
    uint64 number = 0; // changes when the partitions do
    Oid index;         // REINDEX CONCURRENTLY may have put it in the place of the one asked for
    NameData index_name{};
    uint64 index_version = 0;
    std::optional<GuardDefinition> guard{};
    Vector<Partition> partitions{}; // ordered by table
    Vector<Oid> parents{};          // the partitioned tables
    Vector<TransactionId> builders{};

    const Partition *find(Oid table) const;
};

// Keeps a list up to date, for as long as the memory context in which it was made.
class Partitions {
public:
    Partitions(Oid table, Oid index) : table_(table), list_{.index = index} { changed_.reserve(8); }

    // For the relation cache's callback.
    void note_change(Oid relation);
    // Takes in all changes so far. The list's contents are valid until the next call. Raises if the
    // index misses any row.
    const PartitionList &current() {
        AcceptInvalidationMessages();
        if (has_all_changed_ || is_reading_ || !changed_.empty())
            read();
        return list_;
    }
    const PartitionList &last() const { return list_; }

private:
    void read();

    Oid table_;
    PartitionList list_;
    MemoryContext list_context_ = create_scratch_context();
    bool has_all_changed_ = true;
    Vector<Oid> changed_;
    bool is_reading_ = false; // also after an error in read()
};

} // namespace advisory_ingest
