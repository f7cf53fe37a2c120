#include "ledger/forget_between.h"

#include "ledger/look_up.h"
#include "ledger/rebuild.h"
#include "server/table_scan.h"

namespace advisory_ingest {

namespace {

using State = LogReader::State;

// One pass over the log. It goes by a snapshot, so that a call's keys are forgotten all or none.
struct Pass {
    Ledger &ledger;
    LedgerIndex &index;
    const Subject &subject;
    TimestampTz since;
    TimestampTz until;
    TimestampTz started; // the first pass
    Snapshot snapshot = nullptr;
    uint64 forgotten = 0;
    bool has_waited = false;

    void run() {
        snapshot = RegisterSnapshot(GetLatestSnapshot());
        MemoryContext scratch = create_scratch_context();
        BufferAccessStrategy ring = GetAccessStrategy(BAS_VACUUM);
        LogReader row(index.log(), index.shape(), ring);
        const BlockNumber blocks = RelationGetNumberOfBlocks(index.log());
        for (BlockNumber block = 0; block < blocks; block++) {
            CHECK_FOR_INTERRUPTS();
            row.visit_block(block, [&](ItemPointerData address, State) {
                if (is_wanted(row))
                    in_scratch(scratch, [&] { forget_row(row, address); });
            });
        }
        row.release();
        FreeAccessStrategy(ring);
        MemoryContextDelete(scratch);
        UnregisterSnapshot(snapshot);
    }

    bool is_wanted(const LogReader &row) const {
        return row.claimed_at() >= since && row.claimed_at() < until && !row.is_tombstone();
    }

    void forget_row(LogReader &row, ItemPointerData address) {
        for (TransactionId writer; TransactionIdIsValid(writer = try_to_forget(row, address));) {
            row.release();
            wait_for_writer(subject, writer);
        }
    }

    // Returns a transaction that has to end first, if there is one.
    TransactionId try_to_forget(LogReader &row, ItemPointerData address) {
        const State state = row.visit(address);
        if (state == State::gone || state == State::removed || !is_wanted(row))
            return InvalidTransactionId;
        if (state != State::own && XidInMVCCSnapshot(row.writer(), snapshot)) {
            const bool is_older_call = row.claimed_at() <= started;
            has_waited |= is_older_call;
            return is_older_call && state == State::in_doubt ? row.writer() : InvalidTransactionId;
        }
        if (row.is_learned())
            return InvalidTransactionId;
        require_visible_writer(subject, row.writer());

        const Keys keys = row.keys();
        const LookUp found = LookUp::in_index(index, keys);
        if (TransactionIdIsValid(found.doubtful_writer))
            return found.doubtful_writer;
        const Keys need_tombstones = keys.those([&](size_t key) {
            const std::optional<Appearance> &latest = found.latest[key];
            if (!latest || latest->claimed_at != row.claimed_at())
                return false;
            forgotten++;
            // Under SERIALIZABLE, a tombstone is how a concurrent claim learns of this.
            return latest->appearances > 1 || IsolationIsSerializable();
        });
        if (need_tombstones.size() > 0)
            ledger.forget(need_tombstones);
        row.release();
        if (LogReader::is_settled(row.visit(address)))
            row.delete_row(IfBusy::wait);
        return InvalidTransactionId;
    }
};

// Version 0.1.0 did not mark the keys that it learned. They have the log's earliest time, but so do
// those of the first call if the target was empty.
void refuse_unmarked_keys(const LedgerDefinition &definition, const Pass &pass) {
    const NullableDatum updated = definition.value("unmarked_until", TIMESTAMPTZOID);
    if (updated.isnull || pass.since >= DatumGetTimestampTz(updated.value))
        return;
    TimestampTz earliest = DT_NOEND;
    LogReader row(pass.index.log(), pass.index.shape());
    scan_latest_rows(pass.index.log(), [&](TupleTableSlot *slot) {
        row.adopt(*ExecFetchSlotHeapTuple(slot, false, nullptr));
        earliest = std::min(earliest, row.claimed_at());
        return earliest < pass.since;
    });
    if (earliest >= pass.since &&
        earliest < std::min(pass.until, DatumGetTimestampTz(updated.value)))
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("the earliest keys of stream \"%s\" may have been learned from its target",
                       definition.name),
                errdetail("Version 0.1.0 did not record that."),
                errhint("Start the span at %s or later.", timestamptz_to_str(earliest + 1)));
}

} // namespace

uint64 forget_between(const LedgerDefinition &definition, const LedgerStorage &storage,
                      TimestampTz since, TimestampTz until) {
    // A call that began before this one may write its first row only during the first pass.
    constexpr int max_passes = 3;
    const Subject subject{definition.kind, definition.name, definition.log};
    const Retention retention = Retention::of(definition);
    Ledger ledger(storage, subject, retention);
    CommandCounterIncrement(); // a command cannot delete its own rows
    uint64 forgotten = 0;
    with_index(storage, [&](LedgerIndex &index) {
        const TimestampTz now = GetCurrentTimestamp();
        Pass pass{ledger, index, subject, std::max(since, retention.cutoff(now)), until, now};
        refuse_unmarked_keys(definition, pass);
        int passes = 0;
        do
            pass.run();
        while (std::exchange(pass.has_waited, false) && ++passes < max_passes);
        forgotten = pass.forgotten;
    });
    ledger.close();
    return forgotten;
}

} // namespace advisory_ingest
