#include "ledger/look_up.h"

#include "ledger/rebuild.h"
#include "server/table_scan.h"

namespace advisory_ingest {

namespace {

LookUp in_log(Relation log, KeyShape shape, Keys keys) {
    const LookUp result{allocate_zeroed<std::optional<Appearance>>(keys.size())};
    const auto hash = [&](Key key) { return shorten_hash(shape.hash(key, MyStartTimestamp)); };
    const std::span<HashedKey> wanted = allocate<HashedKey>(keys.size());
    for (uint32 input = 0; input < wanted.size(); input++) {
        CHECK_FOR_INTERRUPTS();
        wanted[input] = {hash(keys[input]), input};
    }
    sort_by_hash(wanted);

    LogReader row(log, shape);
    const auto note = [&](Key key, uint32 input) {
        std::optional<Appearance> &latest = result.latest[input];
        if ((latest && latest->claimed_at >= row.claimed_at()) || !shape.equal(key, keys[input]))
            return;
        latest.emplace();
        latest->claimed_at = row.claimed_at();
        latest->is_tombstone = row.is_tombstone();
    };
    scan_latest_rows(log, [&](TupleTableSlot *slot) {
        row.adopt(*ExecFetchSlotHeapTuple(slot, false, nullptr));
        for (size_t position = 0; position < row.key_count(); position++) {
            const Key key = row.key(position);
            for (const HashedKey &match :
                 std::ranges::equal_range(wanted, hash(key), {}, &HashedKey::value))
                note(key, match.input);
        }
        return false;
    });
    return result;
}

} // namespace

LookUp LookUp::in_index(LedgerIndex &index, Keys keys) {
    constexpr size_t keys_per_probe = 1024;
    LookUp result{allocate_zeroed<std::optional<Appearance>>(keys.size())};
    MemoryContext scratch = create_scratch_context();
    for (std::span<const HashedKey> rest = hash_and_sort(keys, index); !rest.empty();)
        in_scratch(scratch, [&] {
            CHECK_FOR_INTERRUPTS();
            const std::span<const HashedKey> step =
                rest.first(std::min(rest.size(), keys_per_probe));
            rest = rest.subspan(step.size());
            Probe probe(index, keys, step);
            if (const TransactionId writer = probe.run(); TransactionIdIsValid(writer))
                result.doubtful_writer = writer;
            for (size_t i = 0; i < step.size(); i++)
                result.latest[step[i].input] = probe.latest()[i];
        });
    MemoryContextDelete(scratch);
    return result;
}

LookUp LookUp::in_ledger(const LedgerStorage &storage, Keys keys) {
    LookUp result;
    if (RecoveryInProgress()) {
        Relation log = table_open(storage.log, NoLock);
        result = in_log(log, storage.shape, keys);
        table_close(log, NoLock);
    } else {
        with_index(storage, [&](LedgerIndex &index) { result = in_index(index, keys); });
    }
    return result;
}

} // namespace advisory_ingest
