#include "ledger/bulk_load.h"

#include "ledger/rebuild.h"
#include "ledger/upkeep.h"
#include "runs/merge.h"

namespace advisory_ingest {

namespace {

// Writing their run takes some tens of milliseconds, under the upkeep lock.
constexpr size_t max_entries = 2000000;
constexpr size_t max_bytes = size_t{256} << 20;

size_t entries_per_load() {
    // A third for the entries, as much for their sort, and the rest for the caller.
    return std::min(max_entries, maintenance_work_mem * size_t{1024} / (3 * sizeof(Entry)));
}

} // namespace

BulkLoad::BulkLoad(LedgerIndex &index) : index_(index), reader_(index.log(), index.shape()) {
    entries_.reserve(max_keys_per_row); // here, where it outlasts the rows
}

void BulkLoad::add(HeapTuple row) {
    in_scratch(scratch_, [&] {
        CHECK_FOR_INTERRUPTS();
        const ItemPointerData address = append_to_log(index_.log(), row);
        reader_.adopt(*row);
        collect_entries(index_, reader_, address, entries_);
        bounds_.add(bounds_of_row(reader_, index_.shape()));
    });
    bytes_ += row->t_len;
}

bool BulkLoad::is_full() const {
    return entries_.size() + max_keys_per_row > entries_per_load() || bytes_ >= max_bytes;
}

// Merges come first, well before there are so many runs that writers would stop to make them.
void BulkLoad::add_as_run() {
    constexpr size_t tolerated_runs = many_runs - 8;
    constexpr uint32 pages_per_merge_step = 256;
    for (bool is_added = false; !is_added;)
        in_scratch(scratch_, [&] {
            locks::acquire(index_.upkeep_lock());
            index_.refresh();
            const Directory &directory = index_.directory();
            is_added = directory.run_count < tolerated_runs || !has_merge_to_do(directory);
            if (is_added) {
                const Run run = write_run(index_.runs(), entries_, bounds_);
                index_.runs().change([&](Directory &now) { now.publish(run, now.run_count); });
            } else {
                merge_step(index_.runs(), pages_per_merge_step);
            }
            locks::release(index_.upkeep_lock());
        });
}

void BulkLoad::finish() {
    sort_by_hash<Entry>(entries_);
    if (bytes_ >= size_t{BLCKSZ} * seal_after / 8)
        add_as_run();
    else
        in_scratch(scratch_, [&] {
            index_.add(entries_);
            keep_up_after_writing(index_, entries_.size(), bytes_);
        });
    entries_.clear();
    bounds_ = {};
    bytes_ = 0;
}

} // namespace advisory_ingest
