#include "guard/btree_peek.h"

namespace advisory_ingest::guard {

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

// The order of uuid_cmp, whose call of memcmp takes a third of the time of a probe.
Datum compare_uuids(PG_FUNCTION_ARGS) {
    const auto halves = [](Datum uuid) {
        std::array<uint64, 2> stored{};
        memcpy(stored.data(), DatumGetPointer(uuid), sizeof stored);
        return std::pair(pg_ntoh64(stored[0]), pg_ntoh64(stored[1]));
    };
    const auto left = halves(PG_GETARG_DATUM(0));
    const auto right = halves(PG_GETARG_DATUM(1));
    PG_RETURN_INT32(int{left > right} - int{left < right});
}

} // namespace

BTreePeek::BTreePeek(Relation index) : search_(_bt_mkscankey(index, nullptr)) {
    _bt_metaversion(index, &search_->heapkeyspace, &search_->allequalimage);
    search_->keysz = IndexRelationGetNumberOfKeyAttributes(index);
    for (int i = 0; i < search_->keysz; i++)
        if (FmgrInfo &compare = search_->scankeys[i].sk_func; compare.fn_oid == F_UUID_CMP)
            compare.fn_addr = compare_uuids;
}

bool BTreePeek::may_hold(Relation index, IndexKey key) {
    for (size_t i = 0; i < key.size(); i++) {
        ScanKeyData &column = search_->scankeys[i];
        column.sk_argument = key[i].value;
        column.sk_flags = (column.sk_flags & ~SK_ISNULL) | (key[i].isnull ? SK_ISNULL : 0);
    }
    pgstat_count_index_scan(index);

    Buffer leaf = keys_are_close_ ? last_leaf_if_right(index) : InvalidBuffer;
    if (!BufferIsValid(leaf)) {
        leaf = compat::find_btree_leaf(index, search_);
        if (!BufferIsValid(leaf))
            return false;
        prefetch_entries(BufferGetPage(leaf));
        const BlockNumber block = BufferGetBlockNumber(leaf);
        keys_are_close_ = std::exchange(last_leaf_, block) == block;
    }
    const bool found = leaf_may_hold(index, BufferGetPage(leaf));
    _bt_relbuf(index, leaf);
    return found;
}

// The page may have been split, and even recycled, so it has to vouch for itself.
Buffer BTreePeek::last_leaf_if_right(Relation index) const {
    const Buffer buffer = _bt_getbuf(index, last_leaf_, BT_READ);
    Page page = BufferGetPage(buffer);
    const BTPageOpaqueData *links = BTPageGetOpaque(page);
    if (P_ISLEAF(links) && !P_IGNORE(links) &&
        PageGetMaxOffsetNumber(page) >= P_FIRSTDATAKEY(links) &&
        _bt_compare(index, search_, page, P_FIRSTDATAKEY(links)) > 0 &&
        (P_RIGHTMOST(links) || _bt_compare(index, search_, page, P_HIKEY) <= 0))
        return buffer;
    _bt_relbuf(index, buffer);
    return InvalidBuffer;
}

bool BTreePeek::leaf_may_hold(Relation index, Page page) const {
    const BTPageOpaqueData *links = BTPageGetOpaque(page);
    const OffsetNumber end = OffsetNumberNext(PageGetMaxOffsetNumber(page));
    OffsetNumber low = P_FIRSTDATAKEY(links);
    for (OffsetNumber high = end; low < high;) {
        const OffsetNumber middle = std::midpoint(low, high);
        const int32 order = _bt_compare(index, search_, page, middle);
        if (order == 0)
            return true;
        if (order > 0)
            low = OffsetNumberNext(middle);
        else
            high = middle;
    }
    return low == end && !P_RIGHTMOST(links) && _bt_compare(index, search_, page, P_HIKEY) >= 0;
}

} // namespace advisory_ingest::guard
