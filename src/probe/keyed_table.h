// Finding the rows with a key in a table and all of its partitions, through one B-tree index.
//
// A partition is locked only while it is read: its index for a peek, and the table too if that
// finds an entry. So a transaction keeps no lock on a partition that it does not write, and never
// holds an index's lock while it waits for the table's.
#pragma once

#include "btree/leaves.h"
#include "locking/claim.h"
#include "partition_map/partition_map.h"
#include "server/cache.h"
#include "server/function_ref.h"

namespace advisory_ingest {

// What to make of a committed row that an open transaction is updating or deleting.
enum class ChangingRow { await, count };

struct KeySearch {
    IndexKey key;
    bool is_likely_present = false;
    const LockId *lock = nullptr;  // the key's, which is let go during any wait for a partition
    Oid locked_index = InvalidOid; // one that the caller has locked
    LOCKMODE partition_lock = AccessShareLock;

    Snapshot shown_by = nullptr; // if set, only the rows of this MVCC snapshot are visited

    // For counting holders.
    int enough = 1;
    ChangingRow changing = ChangingRow::await;
    bool reads_all_versions = false;
};

struct Holders {
    int count = 0;                               // rows that hold the key for certain
    TransactionId writer = InvalidTransactionId; // who wrote one of them
    // With reads_all_versions:
    bool is_any_attached = false; // in a partition that is not being detached
    bool were_more = false;       // until this transaction deleted some
};

// Lives as long as the memory context in which it was made.
class KeyedTable {
public:
    // A writer into one partition names it, and no lock is then taken further up.
    KeyedTable(Dependencies &dependencies, Oid table, Oid index, Oid locked_partition = InvalidOid);

    Oid table() const { return subject_.relation; }
    const Subject &subject() const { return subject_; }
    const KeyRules &rules() const { return *keys_.rules; }
    const PartitionList &partitions() const { return shared_->partitions.current(); }
    // The caller has the partition locked.
    Partition partition(Oid table) const;

    uint64 hash(IndexKey key) const { return rules().hash(key, keys_.seed); }
    LockId lock_for(uint64 hash) const {
        return {LockKind::guard_key, table(), static_cast<uint32>(hash)};
    }
    LockId lock_for(IndexKey key) const { return lock_for(hash(key)); }

    // A writer does this before it locks any key.
    void lock_map() const {
        if (OidIsValid(keys_.map))
            LockRelationOid(keys_.map, RowExclusiveLock);
    }
    bool try_lock_map() const {
        return !OidIsValid(keys_.map) || ConditionalLockRelationOid(keys_.map, RowExclusiveLock);
    }
    // Must follow the storing of each row whose key is new to its partition; see partition_map.h.
    // The key is as that index computes it.
    void note_stored(Oid partition, Oid index, uint64 hash) const {
        if (OidIsValid(keys_.map))
            shared_->map.note_stored(keys_, partition, index, hash);
    }
    // Returns the number of partitions that cannot be mapped.
    size_t fill_map() const { return OidIsValid(keys_.map) ? shared_->map.fill_all(keys_) : 0; }
    size_t count_unmapped() const {
        return OidIsValid(keys_.map) ? shared_->map.count_unmapped(keys_) : 0;
    }

    // Takes the key's lock and counts its holders, whatever the caller's snapshot and rights.
    // Unless there are enough, it waits for every transaction that could change the count.
    // The caller keeps out new partitions, and releases the lock.
    Holders lock_and_count(const KeySearch &search) const;

    // Whether more than one row holds the key of a row that is already stored.
    bool is_duplicate(IndexKey key, ChangingRow changing) const;
    [[noreturn]] void raise_duplicate(IndexKey key, const char *why_not_skipped = nullptr) const;

    // If true, no row has the key and no snapshot shows one with it. False proves nothing. Waits
    // for nothing.
    bool has_no_entry(IndexKey key) const {
        return for_each_index({key}, [](auto &&...) { return Step::blocked; }) == nullptr;
    }

    // Raises if the index lacks entries for rows that the transaction's snapshot shows.
    void require_usable_in_snapshot() const;

    // Calls start(), and then visit(partition, its relation, row) for each row version with the key
    // that some snapshot can still see, committed or not, for as long as visit returns true. Starts
    // again after a wait, or a change of the partitions.
    using Visit = FunctionRef<bool(const Partition &, Relation, TupleTableSlot *)>;
    void for_each_version(const KeySearch &search, FunctionRef<void()> start, Visit visit) const;

private:
    // What all KeyedTables of one index share in a connection, and keep through DDL.
    struct Shared {
        Oid table;
        Oid index;
        MemoryContext context = CurrentMemoryContext;
        Partitions partitions{table, index};
        PartitionMap map{partitions};
        BTreePeek peek{};
    };
    static Shared *share(Oid table, Oid index);

    enum class Step { next, stop, blocked };
    using VisitIndex = FunctionRef<Step(const Partition &, Relation, uint64 list_number,
                                        ItemPointerData sole_row)>;
    const Partition *for_each_index(const KeySearch &search, VisitIndex visit) const;
    bool try_lock(Oid relation, LOCKMODE mode, uint64 list_number) const;
    Step scan(const Partition &partition, Relation index, const KeySearch &search,
              ItemPointerData sole_row, Visit visit) const;
    TransactionId count(const KeySearch &search, Holders &holders) const;

    Subject subject_;
    Shared *shared_;
    PartitionMap::Keys keys_{};
};

} // namespace advisory_ingest
