#include "ledger/ledger_index.h"

#include "runs/run_filter.h"

namespace advisory_ingest {

int seal_after = (24 << 20) / BLCKSZ;

// The value of an integer or a time, and the first bytes of anything else.
RankRange rank_of(KeyShape shape, Key key) {
    const KeyColumn &column = shape.columns[0];
    KeyRank rank{};
    if (column.bytewise) {
        const std::string_view bytes = column.bytes(key[0]);
        if (bytes.size() >= sizeof rank)
            memcpy(rank.data(), bytes.data(), sizeof rank);
        else
            memcpy(rank.data(), bytes.data(), bytes.size());
        if (!column.by_value)
            rank = {pg_ntoh64(rank[0]), pg_ntoh64(rank[1])};
    }
    return {rank, rank};
}

// Naming the tail's file in the source lets one REINDEX repair both parts.
LedgerIndex::LedgerIndex(Relation log, KeyShape shape, const IndexSource &source, Oid runs,
                         Oid pages)
    : log_(log), shape_(shape), runs_(index_open(runs, NoLock)), tail_(index_open(pages, NoLock)),
      runs_source_{mix(source.hashing_version, {compat::file_number(this->pages().relation())}),
                   source.file} {}

void LedgerIndex::close() const {
    index_close(pages().relation(), NoLock);
    index_close(runs_.relation(), NoLock);
}

// A move to another tablespace can be rolled back after the tail was sealed into the new file.
IndexSource LedgerIndex::tail_source() const {
    return {directory().seed, compat::file_number(runs_.relation())};
}

// A recovery leaves the tail with no source. A connection that still has the library of 0.1.0
// empties it and leaves the source, and the runs lack the rows that it has inserted.
bool LedgerIndex::are_runs_started() const {
    const MetaPage &tail = tail_.index().meta();
    return directory().state != IndexState::empty && directory().source == runs_source_ &&
           tail.state != IndexState::discarded &&
           tail.source.format == (tail.state == IndexState::empty ? 0 : page_format_version);
}

bool LedgerIndex::are_runs_complete() const {
    return are_runs_started() && directory().state == IndexState::complete;
}

bool LedgerIndex::is_complete() const {
    const MetaPage &tail = tail_.index().meta();
    return are_runs_complete() && tail.state == IndexState::complete &&
           tail.source == tail_source();
}

bool LedgerIndex::is_rebuilding() const {
    return !are_runs_complete() || (tail_.index().is_started_from(tail_source()) && !is_complete());
}

// Only a connection that hashes the keys differently starts the index over under its users.
void LedgerIndex::refresh() {
    runs_.refresh();
    if (!is_complete())
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("the index of key log \"%s\" was rebuilt while in use",
                       RelationGetRelationName(log_)),
                errhint("Restart the server after an update of a collation library."));
}

bool LedgerIndex::find_in_runs(std::span<const Hash> hashes, const RankRange &ranks,
                               Vector<Entry> &found) const {
    found.clear();
    const std::span<const Run> runs = directory().runs();
    RunSet candidates = 0;
    for (size_t place = 0; place < runs.size(); place++)
        if (runs[place].bounds.ranks.overlaps(ranks))
            candidates |= RunSet{1} << place;
    if (candidates == 0)
        return true;

    const std::span<RunSet> sets = allocate<RunSet>(hashes.size());
    std::ranges::fill(sets, candidates);
    // Keys that rise with time meet one run at most, and so never pay for the filter.
    bool is_current =
        (std::has_single_bit(candidates) && runs.size() > 1) ||
        RunFilter(pages(), tail_.index().meta().newest_custom_page, runs_).narrow(hashes, sets);
    for (size_t i = 0; i < hashes.size(); i++)
        for (RunSet rest = sets[i]; rest != 0 && is_current; rest &= rest - 1)
            is_current = runs_.read(runs[std::countr_zero(rest)], hashes[i], hashes[i] + 1, found);
    pfree(sets.data());
    return is_current;
}

void LedgerIndex::find(std::span<const Hash> hashes, const RankRange &ranks, Hits &hits) {
    // A run can be dropped because its last rows have been replaced since the tail was read.
    for (std::optional<uint64> drops; drops != directory().drop_count;) {
        drops = directory().drop_count;
        hits.in_tail.clear();
        tail_.find(hashes, hits.in_tail);
        refresh();
        while (!find_in_runs(hashes, ranks, hits.in_runs)) {
            const uint64 version = directory().version;
            refresh();
            if (directory().version == version)
                runs_.raise_damaged();
        }
    }
}

// Its neighbours are opened with it, to spare a WAL record for each.
void LedgerIndex::open_block(BlockNumber block) {
    const BlockNumber step = std::clamp(seal_after / 128, 1, 16);
    const BlockNumber first = block - block % step;
    const BlockNumber end = first + std::min(step, InvalidBlockNumber - first);
    runs_.change([&](Directory &directory) { directory.open_blocks.add({first, end}); });
}

void LedgerIndex::add(std::span<Entry> entries) {
    if (entries.empty())
        return;
    for (uint64 epoch = directory().epoch;; epoch = directory().epoch) {
        for (Entry &entry : entries)
            entry = Tail::tagged(entry, epoch);
        tail_.index().add(entries);

        refresh();
        BlockNumber previous = InvalidBlockNumber;
        for (const Entry &entry : entries)
            if (std::exchange(previous, entry.block()) != entry.block() &&
                !directory().open_blocks.contains(entry.block()))
                open_block(entry.block());
        if (directory().epoch == epoch)
            return;
    }
}

} // namespace advisory_ingest

extern "C" PGDLLEXPORT void _PG_init(); // NOLINT: the server's name
void _PG_init() {
    using advisory_ingest::seal_after;
    DefineCustomIntVariable(
        "advisory_ingest.seal_after", "Sets how much of a key log is indexed outside the WAL.",
        "The first write after a crash or a promotion reads about this much of the log.",
        &seal_after, seal_after, 1, (1 << 30) / BLCKSZ, PGC_SUSET, GUC_UNIT_BLOCKS, nullptr,
        nullptr, nullptr);
}
