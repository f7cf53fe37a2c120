// The entries of one group of a hash index.
//
// The head's buffer lock protects the whole group, so vacuum and plain inserts, which hold no
// advisory lock, are safe beside claims. Every change first pins or allocates all the pages that it
// needs and only then writes, with nothing left that can fail: an error loses no entry.
#pragma once

#include "hash_index/leaves.h"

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
    // Appends all entries, in no order.
    void read(Vector<Entry> &entries) const;
    size_t size() const;

    bool has_room_for(size_t count) const { return head_->size() + count <= HeadPage::capacity; }
    // Adds sorted entries of this group's range, or else splits the group. Returns how many it
    // added.
    size_t add_or_split(std::span<const Entry> entries) const;

    // Needs no new page, so that a vacuum can free a full disk.
    template <typename IsUseless>
    void remove_if(IsUseless is_useless) const {
        for_each_in_chain(exclusive, [&](const Group &group) {
            HeadPage &head = *group.head_;
            const Leaves leaves(pages_, head, 0);
            auto recent = head.recent;
            const auto kept_of = [&](std::span<Entry> all) {
                return all.first(all.size() - std::ranges::remove_if(all, is_useless).size());
            };
            const std::span<Entry> sorted = kept_of(leaves.read(head));
            const size_t recent_count = kept_of(std::span(recent).first(head.recent_count)).size();
            if (sorted.size() + recent_count < head.size()) {
                head.recent = recent;
                head.recent_count = recent_count;
                group.replace(leaves, sorted);
            }
            leaves.release();
        });
    }

private:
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
    // Moves the recent entries to the leaves, with the extra ones, which are sorted.
    Leaves flush(std::span<const Entry> extra = {}) const;
    void replace(const Leaves &leaves, std::span<const Entry> entries) const;
    void split() const;

    IndexPages pages_;
    IndexPage<HeadPage> head_;
};

} // namespace advisory_ingest
