// A table with all of its partitions, as seen through one B-tree index.
#pragma once

#include "engine/claim.h"
#include "guard/btree_peek.h"
#include "server/cache.h"

namespace advisory_ingest::guard {

// A relation that stores rows: a partition, or the table itself if it has none.
struct Leaf {
    Oid table;
    Oid index;
    BTreePeek peek;
};

struct Census {
    int holders;                 // rows that hold the key for certain, up to the number asked for
    TransactionId holder_writer; // who wrote one of them
};

// What to make of a committed row that an open transaction is updating or deleting.
enum class ChangingRow { await, count };

// Lives in a cached object, to whose dependencies it adds every table and index.
class KeyedTable {
public:
    KeyedTable(Dependencies &dependencies, Oid table, Oid index, const char *name);

    Oid table() const { return subject_.relation; }
    const Subject &subject() const { return subject_; }
    const KeyRules &rules() const { return *rules_; }
    std::span<Leaf> leaves() const { return leaves_; }
    bool is_stale() const { return dependencies_->is_stale(); }
    LockId lock_for(IndexKey key) const;

    // Takes the key's lock and counts its holders, whatever the caller's snapshot and rights.
    // Unless there are enough, it waits for every transaction that could change the count.
    // The caller has the table locked against ATTACH PARTITION, and releases the lock.
    Census lock_and_count(const LockId &lock, IndexKey key, int enough,
                          ChangingRow changing = ChangingRow::await) const;

    // Raises if more than one row holds the key of a row that is already stored.
    void require_unique(IndexKey key, ChangingRow changing) const;
    [[noreturn]] void raise_duplicate(IndexKey key) const;

    // If true, no row has the key and no snapshot shows one with it. False proves nothing.
    bool has_no_entry(IndexKey key) const {
        return std::ranges::none_of(leaves_, [&](Leaf &leaf) { return may_hold(leaf, key); });
    }

    // Raises if the index lacks entries for rows that the transaction's snapshot shows.
    void require_usable_in_snapshot() const;

    // Calls visit(leaf's number, its relation, row) for each row version with that key that some
    // snapshot can still see, committed or not, for as long as visit returns true.
    template <typename Visit>
    void for_each_version(IndexKey key, bool likely_present, Visit visit) const {
        const bool peek_first = !likely_present || leaves_.size() > 1;
        bool wanted = true;
        for (size_t number = 0; wanted && number < leaves_.size(); number++) {
            if (peek_first && !may_hold(leaves_[number], key))
                continue;
            Scan scan(leaves_[number], rules_->scan_keys(key));
            while (wanted && scan.next())
                wanted = visit(number, scan.table, scan.row);
            scan.end();
        }
    }

private:
    // Its snapshot takes no predicate locks, so a serializable caller's probes conflict with
    // nobody.
    struct Scan {
        Scan(const Leaf &leaf, std::span<ScanKeyData> keys);
        bool next() const { return index_getnext_slot(state, ForwardScanDirection, row); }
        void end() const;

        Relation table;
        Relation index;
        TupleTableSlot *row;
        SnapshotData not_vacuumable{};
        IndexScanDesc state;
    };

    static bool may_hold(Leaf &leaf, IndexKey key);
    void add_leaves(Oid table, Oid index);
    TransactionId count(IndexKey key, int enough, ChangingRow changing, Census &census) const;

    Dependencies *dependencies_;
    Subject subject_;
    Oid index_;
    uint64 seed_;
    KeyRules *rules_ = nullptr;
    Vector<Leaf> leaves_;
    Vector<TransactionId> builders_; // of indexes that older snapshots cannot use
};

bool is_index(Oid relation);
// Whether every row of the index's table, in every partition, has its entry.
bool is_complete(Oid index);

// REINDEX CONCURRENTLY gives an index's name to a copy, and marks the old one invalid, under no
// lock that holds us off. So it can do that between any two of our looks at the catalogs.
struct NamedIndex {
    Oid oid;
    const char *name; // by which it was found

    // For an index that has just lost its name, the name that it had. Takes no lock.
    static NamedIndex of(Oid index);
    // One that has lost its name since is kept up for as long as we hold our lock on its table.
    bool was_complete() const;
};

} // namespace advisory_ingest::guard
