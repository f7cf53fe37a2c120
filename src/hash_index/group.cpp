#include "hash_index/group.h"

namespace advisory_ingest {

void Group::find_in_leaf(size_t leaf, Hash hash, Vector<Entry> &found) const {
    const size_t count =
        std::min(LeafPage::capacity, head_->sorted_count - leaf * LeafPage::capacity);
    const bool is_last = leaf + 1 == leaves_for(head_->sorted_count);
    const Hash start = head_->leaf_starts[leaf];
    const Hash end = is_last ? head_->end() : head_->leaf_starts[leaf + 1];

    const auto page = pages_.pin<LeafPage>(head_->leaves[leaf]);
    const std::span<const Entry> entries = std::span(page->entries).first(count);
    for (size_t at = first_at_or_after(entries, hash, start, end);
         at < count && entries[at].hash() == hash; at++)
        found.push_back(entries[at]);
    page.release();
}

void Group::find(Hash hash, Vector<Entry> &found) const {
    for_each_in_chain(share, [&](const Group &group) {
        const HeadPage &head = group.head();
        for (const Entry &entry : std::span(head.recent).first(head.recent_count))
            if (entry.hash() == hash)
                found.push_back(entry);

        const size_t used = leaves_for(head.sorted_count);
        for (size_t leaf = 0; leaf < used && head.leaf_starts[leaf] <= hash; leaf++)
            if (leaf + 1 == used || head.leaf_starts[leaf + 1] >= hash)
                group.find_in_leaf(leaf, hash, found);
    });
}

void Group::read(Vector<Entry> &entries) const {
    for_each_in_chain(share, [&](const Group &group) {
        const HeadPage &head = group.head();
        const Leaves leaves(pages_, head, 0);
        entries.append(leaves.read(head));
        entries.append(std::span(head.recent).first(head.recent_count));
        leaves.release();
    });
}

size_t Group::size() const {
    size_t size = 0;
    for_each_in_chain(share, [&](const Group &group) { size += group.head().size(); });
    return size;
}

Leaves Group::flush(std::span<const Entry> extra) const {
    const Leaves leaves(pages_, *head_, head_->size() + extra.size());
    if (head_->recent_count == 0 && extra.empty())
        return leaves;

    // Static, to spare a large allocation every few hundred keys.
    static std::array<Entry, HeadPage::capacity> merged;
    const std::span<Entry> recent = std::span(head_->recent).first(head_->recent_count);
    sort_by_hash<Entry>(recent, merged, hash_bits - static_cast<int>(head_->depth));
    const auto end =
        std::ranges::merge(recent, extra, merged.begin(), {}, &Entry::hash, &Entry::hash).out;
    leaves.insert(*head_, {merged.begin(), end});
    head_->recent_count = 0;
    head_.mark_dirty();
    return leaves;
}

void Group::replace(const Leaves &leaves, std::span<const Entry> entries) const {
    leaves.write(*head_, entries);
    head_->filter.clear();
    for (const Entry &entry : entries)
        head_->filter.add(entry.hash());
    for (const Entry &entry : std::span(head_->recent).first(head_->recent_count))
        head_->filter.add(entry.hash());
    head_.mark_dirty();
}

void Group::split() const {
    Leaves leaves = flush();
    const std::span<const Entry> entries = leaves.read(*head_);
    const Hash middle = std::midpoint(head_->start, head_->end());
    const auto boundary = std::ranges::lower_bound(entries, middle, {}, &Entry::hash);
    const std::span<const Entry> kept(entries.begin(), boundary);
    const std::span<const Entry> moved(boundary, entries.end());

    leaves.grow_to(leaves_for(kept.size()) + leaves_for(moved.size()), pages_);
    const Group other(pages_, pages_.add_page<HeadPage>());
    other.head_.lock(exclusive);

    if (head_->depth < hash_bits)
        head_->upper_half[head_->depth++] = other.head_.block();
    else // The middle is the one hash value itself, so all entries move.
        other.head_->overflow = std::exchange(head_->overflow, other.head_.block());
    other.head_->start = middle;
    other.head_->depth = head_->depth;
    const Leaves other_leaves = leaves.split_off(leaves_for(kept.size()));
    replace(leaves, kept);
    other.replace(other_leaves, moved);

    other.release();
    other_leaves.release();
    leaves.release();
}

size_t Group::add_or_split(std::span<const Entry> entries) const {
    if (head_->depth == hash_bits)
        entries = entries.first(std::min(entries.size(), HeadPage::capacity));
    if (!has_room_for(entries.size())) {
        split();
        return 0;
    }

    if (head_->recent_count + entries.size() <= HeadPage::recent_capacity) {
        std::ranges::copy(entries, &head_->recent[head_->recent_count]);
        head_->recent_count += entries.size();
        head_.mark_dirty();
    } else {
        flush(entries).release();
    }
    for (const Entry &entry : entries)
        head_->filter.add(entry.hash());
    return entries.size();
}

} // namespace advisory_ingest
