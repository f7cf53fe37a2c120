#include "hash_index/hash_index.h"

namespace advisory_ingest {

// For each value of a hash's leading bits, a head from which the trie leads to its group. Heads
// never move and remember their splits, so an outdated shortcut only costs a step. Kept with the
// connection's relation cache entry, as one chunk.
struct HashIndex::Shortcuts {
    uint64 seed;
    uint32 bits;

    BlockNumber *heads() { return reinterpret_cast<BlockNumber *>(this + 1); }
    BlockNumber &operator[](Hash hash) { return heads()[hash >> (hash_bits - bits)]; }
};

HashIndex::Shortcuts &HashIndex::shortcuts() const {
    Relation index = pages_.relation();
    // Three to six for each group.
    const uint32 bits = std::bit_width(meta_.blocks_in_use / 4);
    auto *known = static_cast<Shortcuts *>(index->rd_amcache);
    if (known != nullptr && known->seed == meta_.seed && known->bits >= bits)
        return *known;

    const size_t count = size_t{1} << bits;
    auto *fresh = new (
        MemoryContextAlloc(index->rd_indexcxt, sizeof(Shortcuts) + count * sizeof(BlockNumber)))
        Shortcuts{meta_.seed, bits};
    std::fill_n(fresh->heads(), count, root_block);
    index->rd_amcache = fresh;
    if (known != nullptr)
        pfree(known);
    return *fresh;
}

Group HashIndex::lock_group(Hash hash, int mode) const {
    CHECK_FOR_INTERRUPTS();
    Shortcuts &shortcut = shortcuts();
    BlockNumber block = shortcut[hash];
    for (int previous_match = -1;;) {
        const auto head = pages_.lock<HeadPage>(block, mode);
        const int match = hash_bits - static_cast<int>(std::bit_width(hash ^ head->start));
        if (match <= previous_match)
            pages_.raise_damaged(block);

        if (match >= static_cast<int>(head->depth)) {
            if (previous_match >= 0 && head->depth <= shortcut.bits)
                std::fill_n(&shortcut[head->start], size_t{1} << (shortcut.bits - head->depth),
                            block);
            return {pages_, head};
        }
        block = head->upper_half[match];
        head.unlock_and_release();
        if (match < static_cast<int>(shortcut.bits))
            shortcut[hash] = block;
        previous_match = match;
    }
}

void HashIndex::find(std::span<const Hash> hashes, Vector<Entry> &found) const {
    for (size_t i = 0; i < hashes.size();)
        visit_group(hashes[i], share, [&](const Group &group) {
            for (const Hash end = group.head().end(); i < hashes.size() && hashes[i] < end; i++)
                if (group.may_contain(hashes[i]))
                    group.find(hashes[i], found);
        });
}

void HashIndex::start_over(const IndexSource &source) {
    const uint64 seed = draw_seed();
    pages_.change_meta([](MetaPage &meta) {
        meta.state = IndexState::empty;
        meta.blocks_in_use = root_block;
    });
    pages_.add_page<HeadPage>().release();
    pages_.change_meta([&](MetaPage &meta) {
        meta.state = IndexState::rebuilding;
        meta.source = source;
        meta.seed = seed;
        meta.rebuilt_blocks = 0;
        meta.none_older_than = DT_NOBEGIN;
        meta.searched_blocks = 0;
        meta.newest_custom_page = 0;
    });
    reread_meta();
}

} // namespace advisory_ingest
