#include "ledger/erasure.h"

#include "ledger/ledger_setup.h"
#include "ledger/look_up.h"
#include "ledger/prune.h"
#include "ledger/rebuild.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

using State = LogReader::State;

// Bounds how long the writers of the keys that stay may have to wait for a commit.
constexpr size_t keys_per_step = 20000;

bool is_in_every_snapshot(TransactionId writer) {
    int older = 0;
    pfree(GetCurrentVirtualXIDs(writer, true, false, PROC_IS_AUTOVACUUM | PROC_IN_VACUUM, &older));
    return older == 0 && !TransactionIdIsCurrentTransactionId(writer) && !is_after_snapshot(writer);
}

class Eraser {
public:
    Eraser(LedgerIndex &index, bool &has_left_any)
        : index_(index), row_(index.log(), index.shape()), has_left_any_(has_left_any) {}

    // Returns the block at which to go on.
    BlockNumber run_step(BlockNumber block) {
        MemoryContext scratch = create_scratch_context();
        LogReader reader(index_.log(), index_.shape());
        bool has_met_any = true;
        for (; has_met_any && keys_read_ < keys_per_step; block++) {
            has_met_any = false;
            reader.visit_block(block, [&](ItemPointerData, State state) {
                if (!LogReader::is_settled(state) || !reader.is_tombstone())
                    return;
                has_met_any = true;
                in_scratch(scratch, [&] { erase(reader); });
            });
        }
        reader.release();
        return block;
    }

private:
    void erase(LogReader &tombstone) {
        const Probe probe = Probe::of_row(index_, tombstone);
        keys_read_ += tombstone.key_count();
        bool are_all_replaced = true;
        MemoryContext scratch = create_scratch_context();
        for (const Vector<Entry> &entries : {probe.hits().in_tail, probe.hits().in_runs})
            for (const Entry &entry : entries) {
                CHECK_FOR_INTERRUPTS();
                CommandCounterIncrement(); // a command cannot delete its own rows
                // An earlier tombstone is erased when the scan reaches it.
                if (LogReader::is_settled(row_.visit(entry.row())) && !row_.is_tombstone() &&
                    row_.claimed_at() < tombstone.claimed_at())
                    in_scratch(scratch, [&] { are_all_replaced &= replace_row(); });
                row_.release();
            }
        MemoryContextDelete(scratch);
        has_left_any_ |= !(are_all_replaced && is_in_every_snapshot(tombstone.writer()) &&
                           tombstone.delete_row(IfBusy::skip));
    }

    // False if another transaction is deleting it, and may yet roll back.
    bool replace_row() {
        const Keys keys = row_.keys();
        const LookUp found = LookUp::in_index(index_, keys);
        keys_read_ += keys.size();

        LogWriter writer(index_.log(), {index_.shape().columns.first(keys.width)},
                         {row_.claimed_at(), false, row_.is_learned()}, row_.has_marks(),
                         keys.size());
        for (size_t i = 0; i < keys.size(); i++)
            if (!found.latest[i] || found.latest[i]->claimed_at <= row_.claimed_at())
                writer.add(keys[i], row_.mark(i).value_or(0));
        if (writer.pending() == keys.size())
            return true;
        if (!row_.delete_row(IfBusy::skip))
            return false;
        if (writer.pending() > 0)
            index_new_row(index_, writer.write_row());
        return true;
    }

    LedgerIndex &index_;
    LogReader row_;
    bool &has_left_any_;
    size_t keys_read_ = 0;
};

std::optional<LedgerDefinition> own_stream_of(Oid log) {
    const std::optional<LedgerDefinition> definition = own_ledger_of(log);
    return definition && definition->is_stream() ? definition : std::nullopt;
}

// Keeps no lock and needs no index, as most streams have none.
std::optional<BlockNumber> find_tombstone(Oid log_id, BlockNumber block) {
    Relation log = own_stream_of(log_id) ? try_table_open(log_id, AccessShareLock) : nullptr;
    if (log == nullptr)
        return std::nullopt;
    std::optional<BlockNumber> found;
    if (const std::optional<KeyShape> shape = try_shape_of_log(log)) {
        BufferAccessStrategy ring = GetAccessStrategy(BAS_BULKREAD);
        LogReader reader(log, *shape, ring);
        for (const BlockNumber end = RelationGetNumberOfBlocks(log); block < end && !found;
             block++) {
            CHECK_FOR_INTERRUPTS();
            reader.visit_block(block, [&](ItemPointerData, State state) {
                if (LogReader::is_settled(state) && reader.is_tombstone())
                    found = block;
            });
        }
        reader.release();
        FreeAccessStrategy(ring);
    }
    table_close(log, AccessShareLock);
    return found;
}

// Returns the block at which to go on, if any.
std::optional<BlockNumber> erase_some(Oid log_id, BlockNumber from, bool &has_left_any) {
    const std::optional<BlockNumber> block = find_tombstone(log_id, from);
    const std::optional<LedgerDefinition> stream = block ? own_stream_of(log_id) : std::nullopt;
    if (!stream || lock_name(*stream) != stream->pages)
        return std::nullopt;
    LockRelationOid(log_id, RowExclusiveLock);
    std::optional<BlockNumber> next;
    if (own_stream_of(log_id))
        with_index(LedgerStorage::cached_for(log_id), [&](LedgerIndex &index) {
            next = Eraser(index, has_left_any).run_step(*block);
        });
    return next;
}

} // namespace

void erase_forgotten_keys(Oid log) {
    MemoryContext scratch = create_scratch_context();
    bool has_left_any = false;
    for (std::optional<BlockNumber> next = 0; next;)
        run_and_commit(
            [&] { in_scratch(scratch, [&] { next = erase_some(log, *next, has_left_any); }); });
    MemoryContextDelete(scratch);
    if (const char *name = has_left_any ? get_rel_name(log) : nullptr)
        ereport(NOTICE, errmsg("key log \"%s\" still has some forgotten keys", name),
                errhint("Call prune() again when the transactions that are open now have ended."));
}

} // namespace advisory_ingest
