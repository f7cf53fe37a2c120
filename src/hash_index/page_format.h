// The pages of a hash index. They write no WAL and can always be rebuilt from their source, so
// this format may change freely, with page_format_version.
//
// The range of hashes is cut into groups. A group is one head page and up to 8 leaves. The leaves
// hold most of its entries, as one sorted, packed array. The head holds a Bloom filter over all of
// them, and the newest ones, unsorted. A new key thus touches one page: the filter says that it is
// absent, and its entry joins the recent ones. Heads are a sixth of the index, so they stay in
// shared buffers long after the leaves have outgrown them.
//
// A full group splits by the next bit of the hash, and keeps the lower half. It remembers where
// each upper half went, so the heads form a trie that leads from the first to any other; there is
// no directory to lock or to double.
#pragma once

#include "hash_index/entry.h"

namespace advisory_ingest {

inline constexpr uint32 page_format_version = 2;
inline constexpr BlockNumber meta_block = 0;
inline constexpr BlockNumber root_block = 1;
inline constexpr size_t page_space = BLCKSZ - MAXALIGN(SizeOfPageHeaderData);

enum class PageKind : uint32 {
    meta = 0xAD1D0001,
    head,
    leaf,
    custom,
    directory,
    run,
    block_list,
    filter
};

// What the entries were made from. They mean nothing under another source.
struct IndexSource {
    uint64 hashing_version;
    Oid file;
    uint32 format = page_format_version;

    bool operator==(const IndexSource &) const = default;
};

// A recovery leaves an index empty. A discarded one may also have missed changes to its source.
enum class IndexState : uint32 { empty, rebuilding, complete, discarded };

struct MetaPage {
    static constexpr PageKind expected_kind = PageKind::meta;

    PageKind kind;
    IndexState state;
    IndexSource source;
    uint64 seed;                // random, so that nobody can prepare colliding keys
    BlockNumber blocks_in_use;  // any beyond are left from before the last rebuild
    BlockNumber rebuilt_blocks; // of the log, while rebuilding
    BlockNumber sweep_block;    // of the log: where the search for expired rows goes on
    // The index's user may keep a list of pages of its own, and count the changes to them.
    BlockNumber newest_custom_page;
    uint64 custom_epoch;
    // Of the server that last used the index: see IndexPages::read_meta().
    TimestampTz server_start;
    TimestampTz last_unclean_start; // 0 until the first use
    // A ledger's search for its oldest whole key: see Sweep::search_for_oldest().
    TimestampTz none_older_than;
    TimestampTz oldest_so_far;
    BlockNumber searched_blocks;
    BlockNumber sweep_end; // up to here, the search for expired rows leaves out no block

    // Whether there are groups, complete or not, whose entries come from that source.
    bool is_started_from(const IndexSource &wanted) const {
        return (state == IndexState::rebuilding || state == IndexState::complete) &&
               source == wanted;
    }
};

struct LeafPage {
    static constexpr PageKind expected_kind = PageKind::leaf;
    static constexpr size_t capacity = (page_space - sizeof(PageKind)) / sizeof(Entry);

    PageKind kind;
    std::array<Entry, capacity> entries;
};

// Each hash has three bits in one word, so that a test costs one cache line.
struct BloomFilter {
    std::array<uint64, page_space / 2 / sizeof(uint64)> words;

    void clear() { words.fill(0); }
    void add(Hash hash) { words[word(hash)] |= bits(hash); }
    bool may_contain(Hash hash) const { return (words[word(hash)] & bits(hash)) == bits(hash); }

private:
    // The hashes may all begin alike; multiplying spreads the bits in which they differ.
    size_t word(Hash hash) const { return (hash * 0x9E3779B97F4A7C15 >> 32) * words.size() >> 32; }
    static uint64 bits(Hash hash) {
        uint64 bits = 0;
        for (int i = 0; i < 3; i++)
            bits |= uint64{1} << (hash >> 6 * i & 63);
        return bits;
    }
};

struct HeadHeader {
    static constexpr size_t max_leaves = 8;

    PageKind kind;
    uint32 depth; // the group has the hashes that share this many leading bits with start
    Hash start;
    uint32 sorted_count;
    uint32 recent_count;
    uint32 leaf_count;    // some may be spare
    BlockNumber overflow; // a group of one hash value cannot split, so it grows a chain; or 0
    std::array<BlockNumber, hash_bits> upper_half; // by the depth at which it split off
    std::array<BlockNumber, max_leaves> leaves;
    std::array<Hash, max_leaves> leaf_starts;
    BloomFilter filter;
};

struct HeadPage : HeadHeader {
    static constexpr PageKind expected_kind = PageKind::head;
    static constexpr size_t capacity = max_leaves * LeafPage::capacity;
    static constexpr size_t recent_capacity = (page_space - sizeof(HeadHeader)) / sizeof(Entry);

    std::array<Entry, recent_capacity> recent;

    Hash end() const { return start + (Hash{1} << (hash_bits - depth)); }
    size_t size() const { return size_t{sorted_count} + recent_count; }
    bool is_plausible() const {
        return depth <= hash_bits && leaf_count <= max_leaves && recent_count <= recent_capacity &&
               sorted_count <= leaf_count * LeafPage::capacity && size() <= capacity;
    }
};

static_assert(sizeof(HeadPage) <= page_space && sizeof(LeafPage) <= page_space);

} // namespace advisory_ingest
