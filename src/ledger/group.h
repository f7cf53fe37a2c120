// The entries of one group of the ledger's index.
//
// The head's buffer lock protects the whole group, so vacuum and plain inserts, which hold no
// advisory lock, are safe beside claims. Every change first pins or allocates all the pages that it
// needs and only then writes, with nothing left that can fail: an error loses no entry.
#pragma once

#include "ledger/index_pages.h"

namespace advisory_ingest {

class Group {
public:
    // The head is locked, exclusively for any change.
    Group(IndexPages pages, IndexPage<HeadPage> head) : pages_(pages), head_(head) {}

    const HeadPage &head() const { return *head_; }
    void release() const { head_.unlock_and_release(); }

    bool may_contain(Hash hash) const {
        return head_->overflow != 0 || head_->filter.may_contain(hash);
    }
    void find(Hash hash, Vector<Entry> &found) const;

    // Adds sorted entries of this group's range, or else splits the group. Returns how many it
    // added.
    size_t add_or_split(std::span<const Entry> entries) const;

    template <typename IsUseless>
    void remove_if(IsUseless is_useless) const {
        for_each_in_chain(exclusive, [&](const Group &group) {
            Leaves leaves = group.pin_leaves();
            const std::span<Entry> entries = group.load(leaves, {});
            const size_t removed = std::ranges::remove_if(entries, is_useless).size();
            if (removed > 0)
                group.replace(leaves, entries.first(entries.size() - removed));
            leaves.release();
        });
    }

private:
    struct Leaves {
        // The halves of a split can need one more than the whole.
        std::array<IndexPage<LeafPage>, HeadPage::max_leaves + 1> pages;
        size_t count = 0;

        std::span<const IndexPage<LeafPage>> all() const { return {pages.data(), count}; }
        void grow_to(size_t wanted, const IndexPages &index);
        void release() const;
    };

    template <typename Visit>
    void for_each_in_chain(int mode, Visit visit) const {
        visit(*this);
        for (BlockNumber next = head_->overflow; next != 0;) {
            const Group more(pages_, pages_.lock<HeadPage>(next, mode));
            visit(more);
            next = more.head().overflow;
            more.release();
        }
    }

    void find_in_leaf(size_t leaf, Hash hash, Vector<Entry> &found) const;
    Leaves pin_leaves() const;
    // All entries and the extra ones, sorted, without repeats. Valid until the next call.
    std::span<Entry> load(const Leaves &leaves, std::span<const Entry> extra) const;
    void store(std::span<const IndexPage<LeafPage>> leaves, std::span<const Entry> entries) const;
    void refill_filter(std::span<const Entry> entries) const;
    void replace(Leaves &leaves, std::span<const Entry> entries) const;
    void split() const;

    IndexPages pages_;
    IndexPage<HeadPage> head_;
};

} // namespace advisory_ingest
