#include "stream/learn.h"

#include "server/table_scan.h"
#include "stream/recent_keys.h"

namespace advisory_ingest {

namespace {

// Calls visit(Relation) for the table and for each of its descendants, with their writers kept out.
template <typename Visit>
void for_each_table(Oid root, Visit visit) {
    for (const Oid id : oids(find_all_inheritors(root, ShareLock, nullptr))) {
        Relation table = table_open(id, NoLock);
        if (table->rd_rel->relkind == RELKIND_FOREIGN_TABLE)
            ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                    errmsg("cannot learn the keys of foreign table \"%s\"",
                           RelationGetRelationName(table)));
        if (table->rd_rel->relkind == RELKIND_RELATION && !RELATION_IS_OTHER_TEMP(table))
            visit(table);
        table_close(table, NoLock);
    }
}

// Reads the tables themselves, so that row security hides nothing.
class KeyScan {
public:
    explicit KeyScan(const Stream &stream)
        : stream_(stream), shape_(stream.storage.shape), key_(allocate<Datum>(shape_.width())) {}

    // A column that was given another type would need its owner's cast.
    bool has_digests() const {
        const SettableColumn *payload = stream_.target->payload();
        const Oid type = payload != nullptr ? payload->conversion->base_type() : InvalidOid;
        return stream_.compares_payloads && (type == JSONBOID || type == JSONOID);
    }

    // Calls consume(key, digest) for each row. The key lasts until it returns.
    template <typename Consume>
    void run(Oid root, Consume consume) {
        for_each_table(root, [&](Relation table) {
            Vector<AttrNumber> numbers;
            for (const SettableColumn &column :
                 stream_.target->columns().first(shape_.width() + (has_digests() ? 1 : 0)))
                numbers.push_back(get_attnum(RelationGetRelid(table), column.name));

            scan_latest_rows(table, [&](TupleTableSlot *row) {
                if (read_key(row, numbers))
                    consume(key_, has_digests() ? read_digest(row, numbers.back()) : 0);
                return false;
            });
        });
    }

private:
    // False for a key that could not be sent either.
    bool read_key(TupleTableSlot *slot, std::span<const AttrNumber> numbers) const {
        for (size_t i = 0; i < key_.size(); i++) {
            bool is_null = false;
            const Datum value = slot_getattr(slot, numbers[i], &is_null);
            if (is_null)
                return false;
            key_[i] = shape_.columns[i].untoasted(value);
        }
        return shape_.size(key_) <= max_key_bytes;
    }

    int64 read_digest(TupleTableSlot *slot, AttrNumber number) const {
        NullableDatum payload{};
        payload.value = slot_getattr(slot, number, &payload.isnull);
        return stream_.digest_of_payload(payload);
    }

    const Stream &stream_;
    KeyShape shape_;
    std::span<Datum> key_;
};

} // namespace

// Nobody else can see the new stream, so the keys go into its log unprobed. A key that the table
// holds twice may be logged twice, which does no harm. One that it holds thousands of times would
// slow every probe for it.
void learn_target_keys(const Stream &stream) {
    const Oid root = stream.require_target().table();
    Relation log = table_open(stream.storage.log, AccessExclusiveLock);
    Relation pages = index_open(stream.storage.pages.index, NoLock);
    IndexPages(pages).discard();
    index_close(pages, NoLock);

    KeyScan scan(stream);
    LogWriter writer(log, stream.storage.shape, {GetCurrentTimestamp(), false}, scan.has_digests(),
                     max_keys_per_row);
    RecentKeys recent(stream.storage.shape);
    MemoryContext pending = create_scratch_context();
    const auto flush = [&] { in_scratch(pending, [&] { writer.write_row(); }); };
    scan.run(root, [&](Key key, int64 digest) {
        if (recent.is_repeat(key))
            return;
        if (!writer.has_room_for(key))
            flush();
        writer.add(in_context(pending, [&] { return stream.storage.shape.copy(key); }), digest);
    });
    if (writer.pending() > 0)
        flush();
    table_close(log, NoLock);

    // Builds the index now, so that the first event does not have to.
    stream.open_ledger().close();
}

void learn_attached_keys(const Stream &stream, Oid table) {
    constexpr size_t max_batch_keys = 10000;
    constexpr size_t max_batch_bytes = size_t{8} << 20;

    KeyScan scan(stream);
    Ledger ledger = stream.open_ledger();
    const Keys keys = Keys::make(max_batch_keys, stream.storage.shape.width());
    const std::span<int64> digests = allocate<int64>(max_batch_keys);
    size_t count = 0;
    MemoryContext pending = create_scratch_context();
    const auto flush = [&] {
        in_scratch(pending, [&] {
            ledger.claim({keys.values.first(count * keys.width), keys.width},
                         digests.first(scan.has_digests() ? count : 0));
        });
        count = 0;
    };
    scan.run(table, [&](Key key, int64 digest) {
        std::ranges::copy(in_context(pending, [&] { return stream.storage.shape.copy(key); }),
                          keys[count].begin());
        digests[count++] = digest;
        if (count == max_batch_keys || MemoryContextMemAllocated(pending, false) > max_batch_bytes)
            flush();
    });
    flush();
    ledger.close();
}

bool may_have_rows(Oid table) {
    bool has_pages = false;
    for_each_table(table, [&](Relation part) { has_pages |= RelationGetNumberOfBlocks(part) > 0; });
    return has_pages;
}

} // namespace advisory_ingest
