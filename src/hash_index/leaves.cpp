#include "hash_index/leaves.h"

namespace advisory_ingest {

Leaves::Leaves(const IndexPages &pages, const HeadPage &head, size_t entries) {
    for (const BlockNumber block : std::span(head.leaves).first(head.leaf_count))
        add(pages.pin<LeafPage>(block));
    grow_to(leaves_for(entries), pages);
}

void Leaves::add(IndexPage<LeafPage> page) {
    pages_[count_] = page;
    contents_[count_++] = page->entries.data();
}

void Leaves::grow_to(size_t count, const IndexPages &pages) {
    while (count_ < count)
        add(pages.add_page<LeafPage>());
}

void Leaves::release() const {
    for (size_t i = 0; i < count_; i++)
        pages_[i].release();
}

Leaves Leaves::split_off(size_t count) {
    Leaves rest;
    for (size_t i = count; i < count_; i++)
        rest.add(pages_[i]);
    count_ = count;
    return rest;
}

template <typename Change>
void Leaves::change(HeadPage &head, size_t new_size, Change change) const {
    const size_t used = leaves_for(new_size);
    for (size_t i = 0; i < used; i++)
        pages_[i].lock(exclusive);
    change();
    for (size_t i = 0; i < used; i++) {
        head.leaf_starts[i] = contents_[i]->hash();
        pages_[i].mark_dirty();
        pages_[i].lock(BUFFER_LOCK_UNLOCK);
    }
    for (size_t i = 0; i < count_; i++)
        head.leaves[i] = pages_[i].block();
    head.leaf_count = count_;
    head.sorted_count = new_size;
}

// In pieces that cross no page boundary, neither where they are nor where they go.
void Leaves::move_up(size_t begin, size_t end, size_t distance) const {
    const auto room_below = [](size_t index) { return (index - 1) % LeafPage::capacity + 1; };
    while (end > begin) {
        const size_t count = std::min({end - begin, room_below(end), room_below(end + distance)});
        end -= count;
        memmove(&(*this)[end + distance], &(*this)[end], count * sizeof(Entry));
    }
}

// From the top down, so that each old entry moves once.
void Leaves::insert(HeadPage &head, std::span<const Entry> entries) const {
    size_t unmoved = head.sorted_count;
    change(head, unmoved + entries.size(), [&] {
        for (size_t left = entries.size(); left > 0; left--) {
            const Entry &entry = entries[left - 1];
            size_t place = unmoved;
            for (const size_t stride : {8, 1})
                while (place >= stride && (*this)[place - stride].hash() > entry.hash())
                    place -= stride;
            move_up(place, unmoved, left);
            (*this)[place + left - 1] = entry;
            unmoved = place;
        }
    });
}

std::span<Entry> Leaves::read(const HeadPage &head) const {
    static std::array<Entry, HeadPage::capacity> copy;
    for (size_t i = 0; i < leaves_for(head.sorted_count); i++)
        std::copy_n(contents_[i], LeafPage::capacity, &copy[i * LeafPage::capacity]);
    return std::span(copy).first(head.sorted_count);
}

void Leaves::write(HeadPage &head, std::span<const Entry> entries) const {
    change(head, entries.size(), [&] {
        for (size_t start = 0; start < entries.size(); start += LeafPage::capacity)
            std::copy_n(&entries[start], std::min(LeafPage::capacity, entries.size() - start),
                        &(*this)[start]);
    });
}

} // namespace advisory_ingest
