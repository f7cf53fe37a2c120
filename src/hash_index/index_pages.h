// Reading, locking and allocating the pages of a hash index.
#pragma once

#include "hash_index/page_format.h"

namespace advisory_ingest {

inline constexpr int share = BUFFER_LOCK_SHARE;
inline constexpr int exclusive = BUFFER_LOCK_EXCLUSIVE;

// Makes it a page whose contents are a T, all zeros but for its kind.
template <typename T>
void format_page(Page page) {
    PageInit(page, BLCKSZ, 0);
    reinterpret_cast<PageHeader>(page)->pd_lower = BLCKSZ - page_space + sizeof(T);
    reinterpret_cast<T *>(PageGetContents(page))->kind = T::expected_kind;
}

uint64 draw_seed();

// A pinned page whose contents are a T.
template <typename T>
struct IndexPage {
    Buffer buffer = InvalidBuffer;

    T &operator*() const { return *reinterpret_cast<T *>(PageGetContents(BufferGetPage(buffer))); }
    T *operator->() const { return &**this; }
    BlockNumber block() const { return BufferGetBlockNumber(buffer); }

    void lock(int mode) const { LockBuffer(buffer, mode); }
    void mark_dirty() const { MarkBufferDirty(buffer); }
    void unlock_and_release() const { UnlockReleaseBuffer(buffer); }
    void release() const { ReleaseBuffer(buffer); }

    // Needs the exclusive lock.
    void format() const {
        format_page<T>(BufferGetPage(buffer));
        mark_dirty();
    }
};

class IndexPages {
public:
    explicit IndexPages(Relation index) : index_(index) {}

    Relation relation() const { return index_; }

    // Pins a page whose contents some other lock protects.
    template <typename T>
    IndexPage<T> pin(BlockNumber block) const {
        return checked(read<T>(block));
    }

    template <typename T>
    IndexPage<T> lock(BlockNumber block, int mode) const {
        const IndexPage<T> page = read<T>(block);
        page.lock(mode);
        return checked(page);
    }

    // A blank page, pinned. The metapage's lock is taken, so it comes after any head's.
    template <typename T>
    IndexPage<T> add_page() const {
        const IndexPage<T> page{lock_unused_block()};
        page.format();
        page.lock(BUFFER_LOCK_UNLOCK);
        return page;
    }

    MetaPage read_meta() const;

    template <typename Change>
    void change_meta(Change change) const {
        const auto meta = lock<MetaPage>(meta_block, exclusive);
        change(*meta);
        meta.mark_dirty();
        meta.unlock_and_release();
    }

    // The next user will rebuild the index. Needs a lock that keeps all others out.
    void discard() const {
        change_meta([](MetaPage &meta) { meta.state = IndexState::discarded; });
    }

    // Starts a new file with a metapage that says "empty".
    void create_meta(ForkNumber fork) const;

    [[noreturn]] void raise_damaged(BlockNumber block) const;

    // The two halves of pin().
    template <typename T>
    IndexPage<T> read(BlockNumber block) const {
        if (block == P_NEW)
            raise_damaged(block);
        return {ReadBuffer(index_, block)};
    }

    template <typename T>
    IndexPage<T> checked(IndexPage<T> page) const {
        if (page->kind != T::expected_kind)
            raise_damaged(page.block());
        if constexpr (requires { page->is_plausible(); })
            if (!page->is_plausible())
                raise_damaged(page.block());
        return page;
    }

private:
    Buffer lock_unused_block() const;

    Relation index_;
};

} // namespace advisory_ingest
