// The leaves of one group, pinned, as the one sorted array that they hold.
#pragma once

#include "hash_index/index_pages.h"

namespace advisory_ingest {

constexpr size_t leaves_for(size_t entries) {
    return (entries + LeafPage::capacity - 1) / LeafPage::capacity;
}

// The head's exclusive lock keeps other users out. A leaf's own lock is taken only against the
// buffer manager's writers.
class Leaves {
public:
    // Pins the head's leaves, and new ones if those would not hold that many entries.
    Leaves(const IndexPages &pages, const HeadPage &head, size_t entries);
    void grow_to(size_t count, const IndexPages &pages);
    void release() const;

    // Nothing below can fail.

    // Merges sorted entries into the head's array, in place.
    void insert(HeadPage &head, std::span<const Entry> entries) const;
    // A copy of the head's array, valid until the next call.
    std::span<Entry> read(const HeadPage &head) const;
    // Makes the entries the head's array, and these pages its leaves.
    void write(HeadPage &head, std::span<const Entry> entries) const;
    // Gives up all leaves but the first count.
    Leaves split_off(size_t count);

private:
    Leaves() = default;

    Entry &operator[](size_t index) const {
        return contents_[index / LeafPage::capacity][index % LeafPage::capacity];
    }
    void add(IndexPage<LeafPage> page);
    void move_up(size_t begin, size_t end, size_t distance) const;
    template <typename Change>
    void change(HeadPage &head, size_t new_size, Change change) const;

    // The halves of a split can need one more than the whole.
    std::array<IndexPage<LeafPage>, HeadPage::max_leaves + 1> pages_;
    std::array<Entry *, HeadPage::max_leaves + 1> contents_{};
    size_t count_ = 0;
};

} // namespace advisory_ingest
