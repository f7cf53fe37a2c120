#include "runs/run_store.h"

namespace advisory_ingest {

RunStore::RunStore(Relation index) : pages_(index), directory_(allocate<Directory>(1).data()) {
    directory_->state = IndexState::empty;
    refresh();
}

void RunStore::refresh() {
    if (known_length_ == 0)
        known_length_ = RelationGetNumberOfBlocks(pages_.relation());
    if (known_length_ == 0)
        return;
    const IndexPage<Directory> page{ReadBuffer(pages_.relation(), directory_block)};
    page.lock(share);
    // A crash can leave the file extended and the page not yet written.
    if (!PageIsNew(BufferGetPage(page.buffer))) {
        if (page->kind != Directory::expected_kind)
            pages_.raise_damaged(directory_block);
        if (page->source.format != page_format_version) {
            directory_->state = IndexState::empty;
        } else if (directory_->state == IndexState::empty || page->version != directory_->version ||
                   page->seed != directory_->seed) {
            if (!page->is_plausible())
                pages_.raise_damaged(directory_block);
            memcpy(static_cast<void *>(directory_), &*page,
                   offsetof(Directory, run_slots) + page->run_count * sizeof(Run));
        }
    }
    page.unlock_and_release();
}

void RunStore::start_over(const IndexSource &source) {
    const uint64 seed = draw_seed();
    grow_towards(directory_block + 1);
    const Buffer buffer = ReadBuffer(pages_.relation(), directory_block);
    LockBuffer(buffer, exclusive);
    write_page<Directory>(buffer, GENERIC_XLOG_FULL_IMAGE, [&](Directory &directory) {
        directory.state = IndexState::rebuilding;
        directory.source = source;
        directory.seed = seed;
    });
    UnlockReleaseBuffer(buffer);
    refresh();
}

// Runs that cannot all stay in shared buffers would only push the filter out.
BufferAccessStrategy RunStore::strategy() const {
    static BufferAccessStrategy ring = nullptr;
    if (std::cmp_less(known_length_, NBuffers))
        return nullptr;
    if (ring == nullptr)
        ring = in_context(TopMemoryContext, [] { return GetAccessStrategy(BAS_BULKREAD); });
    return ring;
}

// The buffer is invalid if the page is no longer the run's.
IndexPage<RunPage> RunStore::lock_page(const Run &run, uint32 number) const {
    const BlockNumber block = run.block_of(number);
    if (block == InvalidBlockNumber)
        pages_.raise_damaged(directory_block);
    const IndexPage<RunPage> page{
        ReadBufferExtended(pages_.relation(), MAIN_FORKNUM, block, RBM_NORMAL, strategy())};
    page.lock(share);
    if (page->kind == RunPage::expected_kind && page->run == run.id &&
        page->count <= RunPage::capacity)
        return page;
    page.unlock_and_release();
    foreign_block_ = block;
    return {};
}

bool RunStore::read(const Run &run, Hash from, Hash to, Vector<Entry> &entries) const {
    // The first page is nearly always the predicted one or the next. A key that is repeated many
    // times displaces its neighbours further, so the steps double.
    int64 low = 0;
    int64 high = int64{run.pages} - 1;
    int64 number = std::min<int64>(run.predicted_page(from), high);
    IndexPage<RunPage> page;
    for (int64 step = 1;; step *= 2) {
        if (low > high)
            return true;
        page = lock_page(run, number);
        if (!BufferIsValid(page.buffer))
            return false;
        if (page->start > from) {
            high = number - 1;
            number = std::max(number - step, std::midpoint(low, high));
        } else if (page->end < from) {
            low = number + 1;
            number = std::min(number + step, std::midpoint(low, high));
        } else {
            break;
        }
        page.unlock_and_release();
    }

    for (;;) {
        const std::span<const Entry> all = std::span(page->entries).first(page->count);
        size_t at = first_at_or_after(all, from, page->start, page->end);
        for (; at < all.size() && all[at].hash() < to; at++)
            entries.push_back(all[at]);
        const bool goes_on = page->end < to && ++number < run.pages;
        page.unlock_and_release();
        if (!goes_on)
            return true;
        CHECK_FOR_INTERRUPTS();
        page = lock_page(run, number);
        if (!BufferIsValid(page.buffer))
            return false;
    }
}

void RunStore::read_locked(const Run &run, Hash from, Hash to, Vector<Entry> &entries) const {
    if (!read(run, from, to, entries))
        raise_damaged();
}

// The upkeep lock also serves as the relation's extension lock.
bool RunStore::grow_towards(BlockNumber length) const {
    constexpr BlockNumber max_blocks_at_once = 256;
    if (known_length_ >= length)
        return true;
    known_length_ = RelationGetNumberOfBlocks(pages_.relation());
    for (BlockNumber added = 0; known_length_ < length && added < max_blocks_at_once; added++) {
        ReleaseBuffer(ReadBuffer(pages_.relation(), P_NEW));
        known_length_++;
    }
    return known_length_ >= length;
}

void RunStore::append_page(const Run &run, const RunPage &page) const {
    const BlockNumber block = run.block_of(run.pages);
    // Reserving blocks writes no WAL for them, so after a recovery the file can be much shorter.
    while (!grow_towards(block + 1))
        CHECK_FOR_INTERRUPTS();
    const Buffer buffer =
        ReadBufferExtended(pages_.relation(), MAIN_FORKNUM, block, RBM_ZERO_AND_LOCK, nullptr);
    write_page<RunPage>(buffer, GENERIC_XLOG_FULL_IMAGE, [&](RunPage &image) { image = page; });
    UnlockReleaseBuffer(buffer);
}

} // namespace advisory_ingest
