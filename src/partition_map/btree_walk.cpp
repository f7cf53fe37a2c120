#include "partition_map/btree_walk.h"

namespace advisory_ingest {

namespace {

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
BTScanInsert search_after(Relation index, IndexTuple entry) {
    BTScanInsert search = _bt_mkscankey(index, entry);
    _bt_metaversion(index, &search->heapkeyspace, &search->allequalimage);
    search->scantid = nullptr;
    search->nextkey = entry != nullptr;
    return search;
}

} // namespace

// As in an index scan, a page's entries and its right link are read at one moment. Entries only
// move right, and no page is recycled while our snapshot could still follow a link to it.
IndexTuple hash_next_keys(Relation index, IndexTuple after, const KeyRules &rules, uint64 seed,
                          size_t wanted, Vector<uint64> &hashes) {
    Assert(ActiveSnapshotSet());
    BTScanInsert search = search_after(index, after);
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
