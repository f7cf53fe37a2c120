// A table with all of its partitions, as seen through one B-tree index.
#pragma once

#include "engine/claim.h"
#include "guard/key_map.h"
#include "guard/named_index.h"

namespace advisory_ingest::guard {

struct Census {
    int holders;                 // rows that hold the key for certain, up to the number asked for
    TransactionId holder_writer; // who wrote one of them
};

// What to make of a committed row that an open transaction is updating or deleting.
enum class ChangingRow { await, count };

// Lives in a cached object, to whose dependencies it adds every table and index. If it has a key
// map, later transactions lock only the partitions that they probe.
class KeyedTable {
public:
    KeyedTable(Dependencies &dependencies, Oid table, Oid index, const char *name);
    static const KeyedTable &open(Oid table, Oid index, const char *name);

    Oid table() const { return subject_.relation; }
    const Subject &subject() const { return subject_; }
    const KeyRules &rules() const { return *rules_; }
    std::span<Leaf *const> leaves() const { return leaves_; }
    bool is_stale() const { return dependencies_->is_stale(); }

    uint64 hash(IndexKey key) const { return rules_->hash(key, seed_); }
    LockId lock_for(uint64 hash) const;
    LockId lock_for(IndexKey key) const { return lock_for(hash(key)); }

    // Comes before a writer locks any key. The table's lock waits out ATTACH PARTITION.
    void lock_for_writing() const;
    bool try_lock_for_writing() const;

    // Takes the key's lock and counts its holders, whatever the caller's snapshot and rights.
    // Unless there are enough, it waits for every transaction that could change the count.
    // The caller has the table locked for writing, and releases the lock.
    Census lock_and_count(const LockId &lock, IndexKey key, int enough,
                          ChangingRow changing = ChangingRow::await) const;

    // Must follow the storing of each row whose key is new to its leaf; see key_map.h.
    void note_stored(Oid leaf, uint64 hash) const {
        if (map_ != nullptr)
            map_->note_stored(leaf, hash);
    }
    // Null unless the table is partitioned and the index has a guard.
    KeyMap *map() const { return map_; }

    // Raises if more than one row holds the key of a row that is already stored.
    void require_unique(IndexKey key, ChangingRow changing) const;
    [[noreturn]] void raise_duplicate(IndexKey key) const;

    // If true, no row has the key and no snapshot shows one with it. False proves nothing.
    bool has_no_entry(IndexKey key) const;

    // Raises if the index lacks entries for rows that the transaction's snapshot shows.
    void require_usable_in_snapshot() const;

    // The leaves that may hold a key, locked.
    struct Search {
        const KeyedTable *table; // this one, or its successor if this one is stale
        IndexKey key;
        KeyMap::Candidates candidates;

        // Calls visit(leaf, its relation, row) for each row version with the key that some snapshot
        // can still see, committed or not, for as long as visit returns true.
        template <typename Visit>
        void for_each_version(bool likely_present, Visit visit) const {
            const auto [leaves, likely] = candidates;
            const size_t without_peek = likely_present && leaves.size() == 1 ? 1 : likely;
            bool wanted = true;
            for (size_t i = 0; wanted && i < leaves.size(); i++) {
                if (i >= without_peek && !leaves[i]->may_hold(key, table->is_stale()))
                    continue;
                Scan scan(*leaves[i], table->rules_->scan_keys(key));
                while (wanted && scan.next())
                    wanted = visit(*leaves[i], scan.table, scan.row);
                scan.end();
            }
        }
    };
    // The key's lock, if the caller holds it, is let go during any wait for a partition.
    Search search(IndexKey key, const LockId *held = nullptr) const;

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

    void depend_on(Oid relation, bool is_leaf) const;
    void add_leaves(Oid table, Oid index);
    void add_leaf(Oid table, Oid index);
    KeyMap::Candidates candidates(IndexKey key) const;
    bool try_lock(std::span<Leaf *const> leaves) const;
    TransactionId count(const LockId &lock, IndexKey key, int enough, ChangingRow changing,
                        Census &census) const;

    Dependencies *dependencies_;
    Subject subject_;
    Oid index_;
    uint64 seed_;
    bool locks_leaves_late_ = false;
    KeyRules *rules_ = nullptr;
    KeyMap *map_ = nullptr;
    Vector<Leaf *> leaves_;
    Vector<TransactionId> builders_; // of indexes that older snapshots cannot use
};

} // namespace advisory_ingest::guard
