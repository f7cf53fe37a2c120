// The index of a key log: sealed runs, which are in the WAL, and a short tail, which is not.
//
// A hit is confirmed in the log, so a stale or repeated entry does no harm. Only a missing one
// could admit a duplicate. Two rules hold for each row of the log that add() has returned for:
//
//   1. Its entries are in a run, or in the tail under the present epoch or the one being sealed.
//   2. Unless they are in a run, its block is among that epoch's blocks in the directory.
//
// The second rule is in the WAL before the row can commit, so a recovery finds the tail again by
// reading only those blocks. When they have grown to advisory_ingest.seal_after, or are too
// scattered, a new epoch begins and the entries of the old one are written as a run: see upkeep.h.
//
// A writer adds its entries under the epoch that it last saw, and then looks at the directory. If
// the epoch is still the same, its seal has not begun and will meet the entries. Otherwise the
// writer adds them again, under the new epoch.
//
// A reader looks in the tail first and at the directory afterwards. Entries leave the tail only
// once the directory lists their run, so the reader meets them in one place or in both.
#pragma once

#include "ledger/storage.h"
#include "ledger/tail.h"
#include "runs/run_store.h"

namespace advisory_ingest {

// The setting advisory_ingest.seal_after, in blocks of the log.
extern int seal_after;

RankRange rank_of(KeyShape shape, Key key);

// Each in the order of their hashes.
struct Hits {
    Vector<Entry> in_tail;
    Vector<Entry> in_runs;
};

class LedgerIndex {
public:
    // The caller holds locks on all three relations.
    LedgerIndex(Relation log, KeyShape shape, const IndexSource &source, Oid runs, Oid pages);
    LedgerIndex(Relation log, const LedgerStorage &storage)
        : LedgerIndex(log, storage.shape, storage.source, storage.log_index, storage.pages.index) {}
    void close() const;

    Relation log() const { return log_; }
    KeyShape shape() const { return shape_; }
    RunStore &runs() { return runs_; }
    Tail &tail() { return tail_; }
    const Directory &directory() const { return runs_.directory(); }
    const IndexPages &pages() const { return tail_.index().pages(); }
    LockId upkeep_lock() const { return {LockKind::ledger_rebuild, RelationGetRelid(log_)}; }

    const IndexSource &runs_source() const { return runs_source_; }
    IndexSource tail_source() const;
    // What follows goes by the copies of the directory and of the tail's metapage.
    bool are_runs_started() const;
    bool are_runs_complete() const;
    bool is_complete() const;
    // Of an index whose runs are started. False while the tail is only waiting to be read again.
    bool is_rebuilding() const;

    // The rest needs a complete index.

    Hash hash(Key key) const { return shorten_hash(shape_.hash(key, directory().seed)); }
    // The hashes are distinct and in order, and their keys lie within those ranks.
    void find(std::span<const Hash> hashes, const RankRange &ranks, Hits &hits);
    // For rows that are in the log already. The entries are in order, and are changed.
    void add(std::span<Entry> entries);
    // Reads the directory again.
    void refresh();

private:
    bool find_in_runs(std::span<const Hash> hashes, const RankRange &ranks,
                      Vector<Entry> &found) const;
    void open_block(BlockNumber block);

    Relation log_;
    KeyShape shape_;
    RunStore runs_;
    Tail tail_;
    IndexSource runs_source_;
};

} // namespace advisory_ingest
