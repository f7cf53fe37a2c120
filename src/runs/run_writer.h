// Writing a run, some pages at a time.
#pragma once

#include "runs/run_store.h"

namespace advisory_ingest {

// All of a source's entries from some hash up to end, in the order of their hashes.
struct Slice {
    std::span<const Entry> entries;
    Hash end;
};

enum class RunProgress { unfinished, finished, out_of_room };

// Load is Slice(Hash from). The slice must last until its next call.
template <typename Load>
class RunWriter {
public:
    RunWriter(const RunStore &store, UnfinishedRun &output, Load load)
        : store_(store), output_(output), load_(load), slice_{{}, output.next_hash} {}

    // Writes about that many pages. They count only once the caller has stored the output in the
    // directory, and are written again otherwise. There is room for the expected entries.
    RunProgress write(uint32 pages) {
        for (uint32 written = 0;; written++) {
            CHECK_FOR_INTERRUPTS();
            output_.next_hash = next_hash();
            if (output_.next_hash == hash_end)
                return RunProgress::finished;
            // The next step can begin only between two hashes.
            if (written >= pages && output_.next_start <= output_.next_hash)
                return RunProgress::unfinished;
            if (output_.run.pages == output_.run.planned_pages)
                return RunProgress::out_of_room;
            write_page();
        }
    }

private:
    Hash next_hash() {
        while (slice_.entries.empty() && slice_.end < hash_end)
            slice_ = load_(slice_.end);
        return slice_.entries.empty() ? hash_end : slice_.entries.front().hash();
    }

    void write_page() {
        Run &run = output_.run;
        // Entries that are predicted for later pages come here too, if those could not hold them.
        const uint64 room_later = uint64{run.planned_pages - run.pages - 1} * RunPage::capacity;
        const auto belongs_here = [&](Hash hash) {
            return hash < hash_end && (run.predicted_page(hash) <= run.pages ||
                                       run.entries + room_later < output_.expected_entries);
        };

        RunPage page{RunPage::expected_kind, 0, run.id, output_.next_start, 0, {}};
        for (; page.count < RunPage::capacity && belongs_here(next_hash()); run.entries++) {
            page.entries[page.count++] = slice_.entries.front();
            slice_.entries = slice_.entries.subspan(1);
        }
        page.end = next_hash();
        if (page.count > 0)
            output_.next_start = page.entries[page.count - 1].hash() + 1;
        store_.append_page(run, page);
        run.pages++;
    }

    const RunStore &store_;
    UnfinishedRun &output_;
    Load load_;
    Slice slice_;
};

} // namespace advisory_ingest
