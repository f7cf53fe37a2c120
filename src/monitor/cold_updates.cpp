#include "monitor/cold_updates.h"

namespace advisory_ingest {

namespace {

constexpr BlockNumber max_pages = 300;
constexpr size_t max_updates_per_page = 20;

// True also for a row that was deleted, or whose update was rolled back.
bool is_replaced_without_hot(HeapTupleHeader row) {
    const bool is_only_locked = HEAP_XMAX_IS_LOCKED_ONLY(row->t_infomask);
    const bool is_hot = HeapTupleHeaderIsHotUpdated(row);
    return (row->t_infomask & HEAP_XMAX_INVALID) == 0 && !is_only_locked && !is_hot;
}

// A row that was rolled back may even have columns that the table never came to have.
bool is_committed(HeapTupleHeader row) {
    const TransactionId writer = HeapTupleHeaderGetRawXmin(row);
    return HeapTupleHeaderXminCommitted(row) ||
           (!HeapTupleHeaderXminInvalid(row) && TransactionIdDidCommit(writer));
}

class Sampler {
public:
    explicit Sampler(Relation table)
        : table_(table), pages_(RelationGetNumberOfBlocks(table)),
          indexed_(compat::hot_blocking_columns(table)) {}

    // Reads one page of each stretch of the table: the first that has changed since it was
    // vacuumed.
    Vector<ColdUpdate> run() {
        const uint64 stretch = pages_ / max_pages + 1;
        Buffer map = InvalidBuffer;
        for (uint64 page = 0; page < pages_;) {
            CHECK_FOR_INTERRUPTS();
            if (VM_ALL_VISIBLE(table_, page, &map)) {
                page++;
                continue;
            }
            read_page(page);
            page = (page / stretch + 1) * stretch;
        }
        if (BufferIsValid(map))
            ReleaseBuffer(map);
        return updates_;
    }

private:
    void read_page(BlockNumber number) {
        // A copy, so that no two pages are ever locked at once.
        PGAlignedBlock copy;
        const Buffer buffer = ReadBuffer(table_, number);
        LockBuffer(buffer, BUFFER_LOCK_SHARE);
        std::memcpy(copy.data, BufferGetPage(buffer), BLCKSZ);
        UnlockReleaseBuffer(buffer);

        Page page = copy.data;
        const size_t enough = updates_.size() + max_updates_per_page;
        for (OffsetNumber offset = FirstOffsetNumber;
             offset <= PageGetMaxOffsetNumber(page) && updates_.size() < enough; offset++) {
            ItemId item = PageGetItemId(page, offset);
            if (!ItemIdIsNormal(item))
                continue;
            HeapTupleData row{};
            row.t_len = ItemIdGetLength(item);
            row.t_data = reinterpret_cast<HeapTupleHeader>(PageGetItem(page, item));
            ItemPointerSet(&row.t_self, number, offset);
            if (is_replaced_without_hot(row.t_data))
                compare_with_successor(row);
        }
    }

    void compare_with_successor(HeapTupleData &old_row) {
        HeapTupleData new_row{};
        new_row.t_self = old_row.t_data->t_ctid;
        const BlockNumber page = ItemPointerGetBlockNumberNoCheck(&new_row.t_self);
        Buffer buffer = InvalidBuffer;
        // A row that moved to another partition points past every page.
        if (page >= pages_ || ItemPointerEquals(&new_row.t_self, &old_row.t_self) ||
            !heap_fetch(table_, SnapshotAny, &new_row, &buffer, false))
            return;

        // The successor may have been removed, and its place given to another row.
        LockBuffer(buffer, BUFFER_LOCK_SHARE);
        const bool is_successor = HeapTupleHeaderGetRawXmin(new_row.t_data) ==
                                      HeapTupleHeaderGetUpdateXid(old_row.t_data) &&
                                  is_committed(new_row.t_data);
        LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
        if (is_successor)
            updates_.push_back({page != ItemPointerGetBlockNumber(&old_row.t_self),
                                changed_columns(old_row, new_row)});
        ReleaseBuffer(buffer);
    }

    // Compares stored bytes, and so never follows a pointer to TOAST data that may be gone.
    Vector<int> changed_columns(HeapTupleData &old_row, HeapTupleData &new_row) const {
        TupleDesc description = RelationGetDescr(table_);
        Vector<int> changed;
        for (int column = 1; column <= description->natts; column++) {
            if (!bms_is_member(column - FirstLowInvalidHeapAttributeNumber, indexed_))
                continue;
            const auto *attribute = TupleDescAttr(description, column - 1);
            bool was_null = false;
            bool is_null = false;
            const Datum before = heap_getattr(&old_row, column, description, &was_null);
            const Datum after = heap_getattr(&new_row, column, description, &is_null);
            if (was_null != is_null ||
                (!is_null && !datumIsEqual(before, after, attribute->attbyval, attribute->attlen)))
                changed.push_back(column);
        }
        return changed;
    }

    Relation table_;
    BlockNumber pages_;
    Bitmapset *indexed_;
    Vector<ColdUpdate> updates_;
};

} // namespace

Vector<ColdUpdate> sample_cold_updates(Relation table) {
    const bool is_heap = table->rd_rel->relkind == RELKIND_RELATION &&
                         table->rd_tableam == GetHeapamTableAmRoutine();
    const bool is_out_of_reach =
        RELATION_IS_OTHER_TEMP(table) || (!RelationIsPermanent(table) && RecoveryInProgress());
    return is_heap && !is_out_of_reach ? Sampler(table).run() : Vector<ColdUpdate>();
}

} // namespace advisory_ingest
