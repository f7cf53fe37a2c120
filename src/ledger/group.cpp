#include "ledger/group.h"

namespace advisory_ingest {

namespace {

constexpr size_t leaves_for(size_t entries) {
    return (entries + LeafPage::capacity - 1) / LeafPage::capacity;
}

// Both are sorted. Few is expected to be much the shorter, so many is copied in long runs.
std::span<Entry> merge_distinct(std::span<const Entry> many, std::span<const Entry> few,
                                std::span<Entry> result) {
    auto out = result.begin();
    auto next = many.begin();
    for (const Entry &entry : few) {
        const auto run_end =
            std::find_if(next, many.end(), [&](const Entry &other) { return entry < other; });
        out = std::copy(next, run_end, out);
        next = run_end;
        if (out == result.begin() || out[-1] != entry)
            *out++ = entry;
    }
    return {result.begin(), std::copy(next, many.end(), out)};
}

} // namespace

void Group::Leaves::grow_to(size_t wanted, const IndexPages &index) {
    for (; count < wanted; count++)
        pages[count] = index.add_page<LeafPage>();
}

void Group::Leaves::release() const {
    for (const IndexPage<LeafPage> &leaf : all())
        leaf.release();
}

void Group::find_in_leaf(size_t leaf, Hash hash, Vector<Entry> &found) const {
    const size_t count =
        std::min(LeafPage::capacity, head_->sorted_count - leaf * LeafPage::capacity);
    const bool is_last = leaf + 1 == leaves_for(head_->sorted_count);
    const Hash start = head_->leaf_starts[leaf];
    const Hash end = is_last ? head_->end() : head_->leaf_starts[leaf + 1];

    const auto page = pages_.pin<LeafPage>(head_->leaves[leaf]);
    const auto &entries = page->entries;
    // Hashes are spread evenly, so a guess lands within a few cache lines.
    size_t at = std::min<size_t>(count, (hash - start) * count / std::max<Hash>(1, end - start));
    while (at > 0 && entries[at - 1].hash() >= hash)
        at--;
    for (; at < count && entries[at].hash() <= hash; at++)
        if (entries[at].hash() == hash)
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

Group::Leaves Group::pin_leaves() const {
    Leaves leaves;
    for (; leaves.count < head_->leaf_count; leaves.count++)
        leaves.pages[leaves.count] = pages_.pin<LeafPage>(head_->leaves[leaves.count]);
    return leaves;
}

std::span<Entry> Group::load(const Leaves &leaves, std::span<const Entry> extra) const {
    // Static, to spare a large allocation every few hundred keys.
    static std::array<Entry, HeadPage::capacity> old_entries, new_entries, all_entries;

    std::array<Entry, HeadPage::recent_capacity> recent = head_->recent;
    std::sort(recent.begin(), recent.begin() + head_->recent_count);
    const auto new_end = std::merge(recent.begin(), recent.begin() + head_->recent_count,
                                    extra.begin(), extra.end(), new_entries.begin());

    for (size_t leaf = 0; leaf < leaves_for(head_->sorted_count); leaf++)
        std::ranges::copy(leaves.pages[leaf]->entries, &old_entries[leaf * LeafPage::capacity]);
    return merge_distinct(std::span(old_entries).first(head_->sorted_count),
                          {new_entries.begin(), new_end}, all_entries);
}

void Group::store(std::span<const IndexPage<LeafPage>> leaves,
                  std::span<const Entry> entries) const {
    head_->sorted_count = entries.size();
    head_->recent_count = 0;
    head_->leaf_count = leaves.size();
    for (size_t i = 0; i < leaves.size(); i++) {
        head_->leaves[i] = leaves[i].block();
        if (entries.empty())
            continue;
        const std::span<const Entry> part =
            entries.first(std::min(entries.size(), LeafPage::capacity));
        entries = entries.subspan(part.size());
        head_->leaf_starts[i] = part.front().hash();
        // Only the buffer manager's writers need this lock.
        leaves[i].lock(exclusive);
        std::ranges::copy(part, leaves[i]->entries.begin());
        leaves[i].mark_dirty();
        leaves[i].lock(BUFFER_LOCK_UNLOCK);
    }
    head_.mark_dirty();
}

void Group::refill_filter(std::span<const Entry> entries) const {
    head_->filter.clear();
    for (const Entry &entry : entries)
        head_->filter.add(entry.hash());
}

void Group::replace(Leaves &leaves, std::span<const Entry> entries) const {
    leaves.grow_to(leaves_for(entries.size()), pages_);
    store(leaves.all(), entries);
    refill_filter(entries);
}

void Group::split() const {
    Leaves leaves = pin_leaves();
    const std::span<const Entry> entries = load(leaves, {});
    const uint32 depth = head_->depth;
    const bool can_halve = depth < hash_bits;
    const Hash middle = std::midpoint(head_->start, head_->end());
    const auto boundary = std::ranges::lower_bound(entries, middle, {}, &Entry::hash);
    const std::span<const Entry> kept(entries.begin(), boundary);
    const std::span<const Entry> moved(boundary, entries.end());

    leaves.grow_to(leaves_for(kept.size()) + leaves_for(moved.size()), pages_);
    const Group other(pages_, pages_.add_page<HeadPage>());
    other.head_.lock(exclusive);

    if (can_halve) {
        head_->upper_half[depth] = other.head_.block();
        head_->depth++;
    } else {
        // The middle is the one hash value itself, so all entries move.
        other.head_->overflow = std::exchange(head_->overflow, other.head_.block());
    }
    other.head_->start = middle;
    other.head_->depth = head_->depth;
    store(leaves.all().first(leaves_for(kept.size())), kept);
    refill_filter(kept);
    other.store(leaves.all().subspan(leaves_for(kept.size())), moved);
    other.refill_filter(moved);

    other.release();
    leaves.release();
}

size_t Group::add_or_split(std::span<const Entry> entries) const {
    if (head_->depth == hash_bits)
        entries = entries.first(std::min(entries.size(), HeadPage::capacity));
    if (head_->size() + entries.size() > HeadPage::capacity) {
        split();
        return 0;
    }

    if (head_->recent_count + entries.size() <= HeadPage::recent_capacity) {
        std::ranges::copy(entries, &head_->recent[head_->recent_count]);
        head_->recent_count += entries.size();
        head_.mark_dirty();
    } else {
        Leaves leaves = pin_leaves();
        const std::span<const Entry> all = load(leaves, entries);
        leaves.grow_to(leaves_for(all.size()), pages_);
        store(leaves.all(), all);
        leaves.release();
    }
    for (const Entry &entry : entries)
        head_->filter.add(entry.hash());
    return entries.size();
}

} // namespace advisory_ingest
