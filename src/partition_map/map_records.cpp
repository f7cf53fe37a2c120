#include "partition_map/map_records.h"

namespace advisory_ingest {

// An entry has the record's block and generation where a ledger's has a place in its log.
Entry MapRecord::entry_for(Hash hash) const {
    ItemPointerData place;
    ItemPointerSet(&place, block, static_cast<OffsetNumber>(generation >> 8));
    return {hash, place, generation & 0xff};
}

BlockNumber MapRecord::block_of(const Entry &entry) {
    const ItemPointerData place = entry.row();
    return ItemPointerGetBlockNumberNoCheck(&place);
}

// An entry keeps 24 bits of its generation, and may be newer than this copy of the record.
bool MapRecord::outdates(const Entry &entry) const {
    const uint32 entrys = uint32{entry.row().ip_posid} << 8 | entry.position();
    return static_cast<int32>((generation - entrys) << 8) > 0;
}

struct MapRecords::RecordPage {
    static constexpr PageKind expected_kind = PageKind::custom;

    PageKind kind;
    BlockNumber next; // an older record, or 0
    MapRecord record;
    uint64 entries;
    // An entry of a B-tree takes at most a third of a page. Its size is 0 at the start.
    IndexTupleData last_read;
    std::array<char, BLCKSZ / 2> rest_of_last_read;
};

template <typename Change>
void MapRecords::change(BlockNumber block, Change change) const {
    const auto page = pages_.lock<RecordPage>(block, exclusive);
    change(*page);
    page.mark_dirty();
    page.unlock_and_release();
}

// The epoch comes first, since that can fail. Whoever sees it waits for the record's lock.
void MapRecords::restart(RecordPage &page, Identity identity) const {
    pages_.change_meta([](MetaPage &meta) { meta.custom_epoch++; });
    page.record.identity = identity;
    page.record.generation++;
    page.record.is_complete = false;
    page.entries = 0;
    page.last_read = {};
}

void MapRecords::list(const MetaPage &meta, Vector<MapRecord> &records) const {
    for (BlockNumber block = meta.newest_custom_page; block != 0;) {
        CHECK_FOR_INTERRUPTS();
        const auto page = pages_.lock<RecordPage>(block, share);
        const MapRecord record = page->record;
        const BlockNumber next = page->next;
        page.unlock_and_release();
        if (record.block != block || next >= block)
            pages_.raise_damaged(block);
        records.push_back(record);
        block = next;
    }
}

void MapRecords::assign(BlockNumber block, Oid trigger) const {
    if (block != 0) {
        change(block, [&](RecordPage &page) {
            restart(page, Identity::none);
            page.record.trigger = trigger;
        });
        return;
    }
    const auto page = pages_.add_page<RecordPage>();
    page.lock(exclusive);
    page->record = {page.block(), trigger};
    pages_.change_meta([&](MetaPage &meta) {
        page->next = std::exchange(meta.newest_custom_page, page.block());
        meta.custom_epoch++;
    });
    page.mark_dirty();
    page.unlock_and_release();
}

void MapRecords::retire(BlockNumber block) const {
    change(block, [&](RecordPage &page) { restart(page, Identity::none); });
}

MapRecords::Progress MapRecords::resume(BlockNumber block, Identity identity) const {
    Progress progress{};
    change(block, [&](RecordPage &page) {
        if (page.record.identity != identity)
            restart(page, identity);
        else if (IndexTupleSize(&page.last_read) > 0)
            progress.last_read = CopyIndexTuple(&page.last_read);
        progress.record = page.record;
    });
    return progress;
}

void MapRecords::advance(const Progress &progress) const {
    change(progress.record.block, [&](RecordPage &page) {
        if (page.record.generation != progress.record.generation)
            return;
        if (progress.last_read != nullptr) {
            memcpy(reinterpret_cast<char *>(&page) + offsetof(RecordPage, last_read),
                   progress.last_read, IndexTupleSize(progress.last_read));
            return;
        }
        pages_.change_meta([](MetaPage &meta) { meta.custom_epoch++; });
        page.record.is_complete = true;
    });
}

uint64 MapRecords::count(BlockNumber block, uint64 added) const {
    uint64 entries = 0;
    change(block, [&](RecordPage &page) { entries = page.entries += added; });
    return entries;
}

} // namespace advisory_ingest
