#include "ledger/history.h"

namespace advisory_ingest {

namespace {

bool is_superseded(LedgerIndex &index, LogReader &row) {
    return std::ranges::all_of(Probe::of_row(index, row).latest(),
                               [&](const std::optional<Appearance> &appearance) {
                                   return appearance && appearance->claimed_at > row.claimed_at();
                               });
}

} // namespace

// A later row of this transaction can only be undone together with the deletion, which follows it.
void shorten_history(LedgerIndex &index, Key key, const Appearance &superseded) {
    constexpr uint32 appearances_between_tries = 16;
    constexpr size_t max_rows_per_try = size_t{4} * appearances_between_tries;
    if (superseded.appearances % appearances_between_tries != 0)
        return;

    const Keys keys{copy_of(key), key.size()};
    Probe probe(index, keys, hash_and_sort(keys, index));
    probe.run();
    CommandCounterIncrement(); // a command cannot delete its own rows

    LogReader row(index.log(), index.shape());
    size_t tried = 0;
    for (const Vector<Entry> &entries : {probe.hits().in_tail, probe.hits().in_runs})
        for (size_t i = 0; i < entries.size() && tried < max_rows_per_try; i++) {
            if (!LogReader::is_settled(row.visit(entries[i].row())))
                continue;
            tried++;
            if (is_superseded(index, row))
                row.delete_row(IfBusy::skip);
        }
    row.release();
}

} // namespace advisory_ingest
