#include "btree/leaves.h"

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

// The entry at that offset has the key, and no earlier leaf does.
void find_sole_row(Relation index, BTScanInsert search, Page page, OffsetNumber at,
                   ItemPointer sole_row) {
    const BTPageOpaqueData *links = BTPageGetOpaque(page);
    const OffsetNumber last = PageGetMaxOffsetNumber(page);
    while (at > P_FIRSTDATAKEY(links) && _bt_compare(index, search, page, at - 1) == 0)
        at--;
    IndexTuple sole = nullptr;
    do {
        // A primary's marks do not hold for a standby's snapshots.
        if (ItemIdIsDead(PageGetItemId(page, at)) && !TransactionStartedDuringRecovery())
            continue;
        if (sole != nullptr)
            return;
        sole = reinterpret_cast<IndexTuple>(PageGetItem(page, PageGetItemId(page, at)));
    } while (++at <= last && _bt_compare(index, search, page, at) == 0);
    if (sole != nullptr && !BTreeTupleIsPosting(sole) &&
        (at <= last || P_RIGHTMOST(links) || _bt_compare(index, search, page, P_HIKEY) < 0))
        *sole_row = sole->t_tid;
}

bool leaf_may_hold(Relation index, BTScanInsert search, Page page, ItemPointer sole_row) {
    const BTPageOpaqueData *links = BTPageGetOpaque(page);
    const OffsetNumber end = OffsetNumberNext(PageGetMaxOffsetNumber(page));
    OffsetNumber low = P_FIRSTDATAKEY(links);
    for (OffsetNumber high = end; low < high;) {
        const OffsetNumber middle = std::midpoint(low, high);
        const int32 order = _bt_compare(index, search, page, middle);
        if (order == 0 && sole_row != nullptr)
            find_sole_row(index, search, page, middle, sole_row);
        if (order == 0)
            return true;
        if (order > 0)
            low = OffsetNumberNext(middle);
        else
            high = middle;
    }
    return low == end && !P_RIGHTMOST(links) && _bt_compare(index, search, page, P_HIKEY) >= 0;
}

uint64 hash_of_entry(Relation index, IndexTuple entry, const KeyRules &rules, uint64 seed) {
    TupleDesc description = RelationGetDescr(index);
    std::array<NullableDatum, INDEX_MAX_KEYS> storage;
    const auto key = std::span(storage).first(IndexRelationGetNumberOfKeyAttributes(index));
    for (int i = 0; std::cmp_less(i, key.size()); i++) {
        key[i].value = index_getattr(entry, i + 1, description, &key[i].isnull);
        if (!key[i].isnull && TupleDescAttr(description, i)->attlen == -1)
            key[i].value = PointerGetDatum(PG_DETOAST_DATUM_PACKED(key[i].value));
    }
    return rules.hash(key, seed);
}

// With no entry, a key of no columns, which comes before all others.
BTScanInsert search_for(Relation index, IndexTuple entry) {
    BTScanInsert search = _bt_mkscankey(index, entry);
    _bt_metaversion(index, &search->heapkeyspace, &search->allequalimage);
    search->scantid = nullptr;
    return search;
}

} // namespace

bool BTreePeek::may_hold(Relation index, IndexKey key, uint64 hash, ItemPointer sole_row) {
    BTScanInsert search = search_for(index, nullptr);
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
    const bool found =
        BufferIsValid(leaf) && leaf_may_hold(index, search, BufferGetPage(leaf), sole_row);
    if (BufferIsValid(leaf))
        _bt_relbuf(index, leaf);
    pfree(search);
    return found;
}

// As in an index scan, a page's entries and its right link are read at one moment. Entries only
// move right, and no page is recycled while our snapshot could still follow a link to it.
IndexTuple hash_next_keys(Relation index, IndexTuple after, const KeyRules &rules, uint64 seed,
                          size_t wanted, Vector<uint64> &hashes) {
    Assert(ActiveSnapshotSet());
    BTScanInsert search = search_for(index, after);
    search->nextkey = after != nullptr;
    Buffer buffer = compat::find_btree_leaf(index, search);
    if (!BufferIsValid(buffer))
        return nullptr;

    Page page = allocate<char>(BLCKSZ).data();
    for (bool has_passed = after == nullptr;;) {
        memcpy(page, BufferGetPage(buffer), BLCKSZ);
        _bt_relbuf(index, buffer);
        CHECK_FOR_INTERRUPTS();

        const BTPageOpaqueData *links = BTPageGetOpaque(page);
        const OffsetNumber last = P_IGNORE(links) ? 0 : PageGetMaxOffsetNumber(page);
        IndexTuple entry = nullptr;
        for (OffsetNumber at = P_FIRSTDATAKEY(links); at <= last; at++) {
            has_passed = has_passed || _bt_compare(index, search, page, at) < 0;
            if (!has_passed)
                continue;
            entry = reinterpret_cast<IndexTuple>(PageGetItem(page, PageGetItemId(page, at)));
            hashes.push_back(hash_of_entry(index, entry, rules, seed));
        }
        if (P_RIGHTMOST(links))
            return nullptr;
        if (entry != nullptr && hashes.size() >= wanted)
            return entry;
        buffer = _bt_getbuf(index, links->btpo_next, BT_READ);
    }
}

} // namespace advisory_ingest
