#include "runs/merge.h"

#include "runs/run_writer.h"

namespace advisory_ingest {

namespace {

std::span<const Run> inputs_at(const Directory &directory, size_t place) {
    return directory.runs().subspan(place, Directory::runs_per_merge);
}

// The place of the oldest runs that are worth merging. Only neighbours are merged, and into
// no more than a third of all entries. A run then spans a fraction of "remember" and soon expires
// as a whole, and the file needs little room for a merge's output beside its inputs.
std::optional<size_t> choose_inputs(const Directory &directory) {
    constexpr size_t tolerated_runs = 24;
    constexpr uint64 max_size_ratio = 3;
    const uint64 max_size = entries_of(directory.runs()) / 3;
    const auto size_at = [&](size_t place) { return entries_of(inputs_at(directory, place)); };
    for (size_t place = 0; place + Directory::runs_per_merge <= directory.run_count; place++) {
        const auto [smallest, largest] =
            std::ranges::minmax_element(inputs_at(directory, place), {}, &Run::entries);
        if (largest->entries > max_size_ratio * smallest->entries)
            continue;
        if (size_at(place) <= max_size)
            return place;
        // These wait for one another, or the first would be left without neighbours of its size.
        place += Directory::runs_per_merge - 1;
    }
    if (directory.run_count <= tolerated_runs)
        return std::nullopt;
    size_t cheapest = 0;
    for (size_t place = 1; place + Directory::runs_per_merge <= directory.run_count; place++)
        if (size_at(place) < size_at(cheapest))
            cheapest = place;
    return cheapest;
}

void start_merge(RunStore &store, size_t place) {
    const std::span<const Run> inputs = inputs_at(store.directory(), place);
    UnfinishedRun merge = store.directory().plan_run(entries_of(inputs));
    for (const Run &input : inputs)
        merge.run.bounds.add(input.bounds);
    // The file grows first, in steps. A seal that is placed behind this run would have to do it
    // all.
    if (store.grow_towards(std::ranges::max(merge.run.extents, {}, &BlockRange::end).end))
        store.change([&](Directory &directory) {
            directory.merge = merge;
            directory.first_merged = place;
        });
}

void continue_merge(RunStore &store, uint32 pages) {
    constexpr uint64 entries_per_slice = 4096;
    UnfinishedRun merge = store.directory().merge;
    const int slice_bits =
        hash_bits - static_cast<int>(std::bit_width(merge.expected_entries / entries_per_slice));

    Vector<Entry> entries;
    const auto load = [&](Hash from) {
        const Hash end = ((from >> slice_bits) + 1) << slice_bits;
        entries.clear();
        for (const Run &input : inputs_at(store.directory(), store.directory().first_merged))
            store.read_locked(input, from, end, entries);
        sort_by_hash<Entry>(entries, slice_bits);
        return Slice{entries, end};
    };
    const RunProgress progress = RunWriter(store, merge, load).write(pages);
    if (progress == RunProgress::out_of_room)
        store.raise_damaged();

    store.change([&](Directory &directory) {
        directory.merge = progress == RunProgress::finished ? UnfinishedRun{} : merge;
        if (progress != RunProgress::finished)
            return;
        directory.publish(merge.run, directory.first_merged, Directory::runs_per_merge);
        directory.merge_count++;
    });
}

} // namespace

bool has_merge_to_do(const Directory &directory) {
    return directory.merge.exists() || choose_inputs(directory);
}

void merge_step(RunStore &store, uint32 pages) {
    if (store.directory().merge.exists())
        continue_merge(store, pages);
    else if (const std::optional<size_t> place = choose_inputs(store.directory()))
        start_merge(store, *place);
}

} // namespace advisory_ingest
