#include "stream/learn.h"

#include "server/list.h"

namespace advisory_ingest {

namespace {

// Nobody else can see the new stream, so the keys go into its log unprobed. A key that the table
// holds twice is logged twice, which does no harm.
class Learner {
public:
    Learner(const Stream &stream, Relation log)
        : stream_(stream), shape_(stream.storage.shape),
          has_digests_(stream.compares_payloads && stream.target->payload() != nullptr),
          writer_(log, shape_, {GetCurrentTimestamp(), false}, has_digests_, max_keys_per_row),
          key_(allocate<Datum>(shape_.width())) {}

    // Reads the table itself, so that row security hides nothing.
    void read(Relation table, Snapshot snapshot) {
        Vector<AttrNumber> numbers;
        for (const TargetColumn &column :
             stream_.target->columns().first(shape_.width() + (has_digests_ ? 1 : 0)))
            numbers.push_back(get_attnum(RelationGetRelid(table), column.name));

        TupleTableSlot *slot = table_slot_create(table, nullptr);
        TableScanDesc scan = table_beginscan(table, snapshot, 0, nullptr);
        while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
            in_scratch(row_context_, [&] { learn(slot, numbers); });
        table_endscan(scan);
        ExecDropSingleTupleTableSlot(slot);
    }

    void flush() {
        if (writer_.pending() > 0)
            in_scratch(pending_context_, [&] { writer_.write_row(); });
    }

private:
    void learn(TupleTableSlot *slot, std::span<const AttrNumber> numbers) {
        CHECK_FOR_INTERRUPTS();
        NullableDatum field{};
        for (size_t i = 0; i < key_.size(); i++) {
            field.value = slot_getattr(slot, numbers[i], &field.isnull);
            if (field.isnull)
                return;
            key_[i] = shape_.columns[i].untoasted(field.value);
        }
        // Such a key cannot be sent either.
        if (shape_.size(key_) > max_key_bytes)
            return;
        if (has_digests_)
            field.value = slot_getattr(slot, numbers.back(), &field.isnull);
        const int64 digest = has_digests_ ? stream_.digest_of_payload(field) : 0;

        if (!writer_.has_room_for(key_))
            flush();
        in_context(pending_context_, [&] {
            for (size_t i = 0; i < key_.size(); i++)
                key_[i] = datumCopy(key_[i], shape_.columns[i].by_value, shape_.columns[i].length);
        });
        writer_.add(key_, digest);
    }

    const Stream &stream_;
    KeyShape shape_;
    bool has_digests_;
    LogWriter writer_;
    std::span<Datum> key_;
    MemoryContext row_context_ = create_scratch_context();
    MemoryContext pending_context_ = create_scratch_context();
};

} // namespace

void learn_target_keys(const Stream &stream) {
    const Oid root = stream.require_target().table();
    if (!compat::owns_relation(root, GetUserId()))
        aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_TABLE, get_rel_name(root));

    Relation log = table_open(stream.storage.log, AccessExclusiveLock);
    Relation pages = index_open(stream.storage.pages.index, NoLock);
    IndexPages(pages).mark_empty();
    index_close(pages, NoLock);

    List *tables = find_all_inheritors(root, ShareLock, nullptr);
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    Learner learner(stream, log);
    for (const ListCell &cell : cells(tables)) {
        Relation table = table_open(cell.oid_value, NoLock);
        if (table->rd_rel->relkind == RELKIND_FOREIGN_TABLE)
            ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                    errmsg("cannot learn the keys of foreign table \"%s\"",
                           RelationGetRelationName(table)));
        if (table->rd_rel->relkind == RELKIND_RELATION && !RELATION_IS_OTHER_TEMP(table))
            learner.read(table, snapshot);
        table_close(table, NoLock);
    }
    learner.flush();
    UnregisterSnapshot(snapshot);
    table_close(log, NoLock);

    // Builds the index now, so that the first event does not have to.
    stream.open_ledger().close();
}

} // namespace advisory_ingest
