#include "probe/btree_peek.h"

namespace advisory_ingest {

namespace {

// A leaf is seldom in the processor's cache, and each step of a binary search would wait for memory
// in turn. GCC would drop the call of a function that does nothing but prefetch.
[[gnu::always_inline]] inline void prefetch_entries(Page page) {
    constexpr int cache_line = 64;
    const auto *header = reinterpret_cast<PageHeader>(page);
    for (int offset = cache_line; offset < header->pd_lower; offset += cache_line)
        __builtin_prefetch(page + offset);
    for (int offset = header->pd_upper; offset < header->pd_special; offset += cache_line)
        __builtin_prefetch(page + offset);
}

// The page may have been split, and even recycled, so it has to vouch for itself.
Buffer lock_if_right_leaf(Relation index, BTScanInsert search, BlockNumber block) {
    const Buffer buffer = _bt_getbuf(index, block, BT_READ);
    Page page = BufferGetPage(buffer);
    const BTPageOpaqueData *links = BTPageGetOpaque(page);
    if (P_ISLEAF(links) && !P_IGNORE(links) &&
        PageGetMaxOffsetNumber(page) >= P_FIRSTDATAKEY(links) &&
        _bt_compare(index, search, page, P_FIRSTDATAKEY(links)) > 0 &&
        (P_RIGHTMOST(links) || _bt_compare(index, search, page, P_HIKEY) <= 0))
        return buffer;
    _bt_relbuf(index, buffer);
    return InvalidBuffer;
}

bool leaf_may_hold(Relation index, BTScanInsert search, Page page) {
    const BTPageOpaqueData *links = BTPageGetOpaque(page);
    const OffsetNumber end = OffsetNumberNext(PageGetMaxOffsetNumber(page));
    OffsetNumber low = P_FIRSTDATAKEY(links);
    for (OffsetNumber high = end; low < high;) {
        const OffsetNumber middle = std::midpoint(low, high);
        const int32 order = _bt_compare(index, search, page, middle);
        if (order == 0)
            return true;
        if (order > 0)
            low = OffsetNumberNext(middle);
        else
            high = middle;
    }
    return low == end && !P_RIGHTMOST(links) && _bt_compare(index, search, page, P_HIKEY) >= 0;
}

} // namespace

bool BTreePeek::may_hold(Relation index, IndexKey key, uint64 hash) {
    BTScanInsert search = _bt_mkscankey(index, nullptr);
    _bt_metaversion(index, &search->heapkeyspace, &search->allequalimage);
    search->keysz = static_cast<int>(key.size());
    for (size_t i = 0; i < key.size(); i++) {
        ScanKeyData &column = search->scankeys[i];
        column.sk_argument = key[i].value;
        column.sk_flags = (column.sk_flags & ~SK_ISNULL) | (key[i].isnull ? SK_ISNULL : 0);
    }
    pgstat_count_index_scan(index);

    const bool is_same_index = last_index_ == RelationGetRelid(index);
    const bool is_same_key = std::exchange(last_hash_, hash) == hash;
    Buffer leaf = is_same_index && (is_same_key || keys_are_close_)
                      ? lock_if_right_leaf(index, search, last_leaf_)
                      : InvalidBuffer;
    const bool descends = !BufferIsValid(leaf);
    if (descends)
        leaf = compat::find_btree_leaf(index, search);
    if (descends && BufferIsValid(leaf)) {
        prefetch_entries(BufferGetPage(leaf));
        const BlockNumber block = BufferGetBlockNumber(leaf);
        keys_are_close_ = std::exchange(last_leaf_, block) == block;
        last_index_ = RelationGetRelid(index);
    }
    const bool found = BufferIsValid(leaf) && leaf_may_hold(index, search, BufferGetPage(leaf));
    if (BufferIsValid(leaf))
        _bt_relbuf(index, leaf);
    pfree(search);
    return found;
}

} // namespace advisory_ingest
