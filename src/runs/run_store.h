// Reading and writing the directory and the runs.
//
// A reader works from a copy of the directory and holds no lock on it. A run can so be dropped or
// merged, and its pages reused, under a reader. Each page names its run: the reader notices, and
// tries again with a new copy.
//
// Anybody may add to the open blocks. All other writing needs the ledger's upkeep lock.
#pragma once

#include "hash_index/index_pages.h"
#include "runs/run_format.h"

namespace advisory_ingest {

class RunStore {
public:
    // Reads the directory. The caller holds a lock on the index.
    explicit RunStore(Relation index);

    Relation relation() const { return pages_.relation(); }
    // The copy. Its state is "empty" if the file has no directory yet.
    const Directory &directory() const { return *directory_; }
    void refresh();
    // For a read that has failed although the copy was current.
    [[noreturn]] void raise_damaged() const { pages_.raise_damaged(foreign_block_); }

    // Drops all runs and draws a new seed.
    void start_over(const IndexSource &source);

    // Applies change(Directory &) to the latest directory as one WAL record, and refreshes the
    // copy.
    template <typename Change>
    void change(Change change) {
        const auto locked = pages_.lock<Directory>(directory_block, exclusive);
        write_page<Directory>(locked.buffer, 0, [&](Directory &directory) {
            directory.version++;
            change(directory);
        });
        *directory_ = *locked;
        locked.unlock_and_release();
    }

    // Appends the run's entries whose hashes are from `from` up to `to`, in order. False if the
    // copy of the directory is outdated.
    [[nodiscard]] bool read(const Run &run, Hash from, Hash to, Vector<Entry> &entries) const;
    // For the holder of the upkeep lock, under whom no run vanishes. The soak stops merges here.
    void read_locked(const Run &run, Hash from, Hash to, Vector<Entry> &entries) const;

    // Extends the file towards that length, by a bounded amount. Tells whether it has got there.
    bool grow_towards(BlockNumber length) const;
    // Writes the run's next page.
    void append_page(const Run &run, const RunPage &page) const;

private:
    BufferAccessStrategy strategy() const;
    IndexPage<RunPage> lock_page(const Run &run, uint32 number) const;

    template <typename T, typename Fill>
    void write_page(Buffer buffer, int flags, Fill fill) const {
        GenericXLogState *record = GenericXLogStart(pages_.relation());
        Page image = GenericXLogRegisterBuffer(record, buffer, flags);
        if (flags == GENERIC_XLOG_FULL_IMAGE)
            format_page<T>(image);
        fill(*reinterpret_cast<T *>(PageGetContents(image)));
        GenericXLogFinish(record);
    }

    IndexPages pages_;
    Directory *directory_;
    mutable BlockNumber known_length_ = 0;                // the file never shrinks
    mutable BlockNumber foreign_block_ = directory_block; // where a read last failed
};

} // namespace advisory_ingest
