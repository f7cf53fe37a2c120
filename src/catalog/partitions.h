// The tables that hold an index's rows: the table's partitions, or the table itself if it has none.
//
// The list is read from the catalogs under one snapshot, and no partition is locked or opened for
// it. It is kept up in place, and only the partitions that an invalidation names are read again. So
// neither locks nor memory grow with the number of partitions times the number of changes.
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

class Partitions {
public:
    Partitions(Oid table, Oid index) : table_(table), index_(index) {}

    // For the relation cache's callback.
    void note_change(Oid relation);
    // Takes in all changes so far, and returns a number that changes when the list does. What the
    // functions below return is valid until the next call. Raises if the index misses any row.
    uint64 refresh() {
        AcceptInvalidationMessages();
        if (has_changed_ || is_reading_)
            read();
        return generation_;
    }

    std::span<const Partition> all() const { return partitions_; } // ordered by table
    const Partition *find(Oid table) const;
    std::span<const TransactionId> builders() const { return builders_; }
    // Whether the table is partitioned and the index has a guard.
    bool is_guarded() const { return guard_name_[0] != '\0'; }
    Oid index() const { return index_; }

private:
    class Reader;
    void read();

    Oid table_;
    Oid index_;
    uint64 index_version_ = 0;
    std::array<char, NAMEDATALEN> guard_name_{};
    Vector<Partition> partitions_;
    Vector<Oid> parents_; // the partitioned tables
    Vector<TransactionId> builders_;
    uint64 generation_ = 1;
    MemoryContext context_ = CurrentMemoryContext;

    bool has_changed_ = true;
    bool has_all_changed_ = true;
    Vector<bool> is_stale_;   // for each partition
    bool is_reading_ = false; // also after an error in read()
    // Meanwhile a relation has changed that may be one of those that the reading finds.
    bool has_unknown_changed_ = false;
};

} // namespace advisory_ingest
