#include "stream/learn.h"

#include "ledger/bulk_load.h"
#include "ledger/ledger_setup.h"
#include "ledger/look_up.h"
#include "ledger/rebuild.h"
#include "server/catalog.h"
#include "server/rights.h"
#include "stream/key_scan.h"
#include "stream/recent_keys.h"
#include "stream/row_file.h"

namespace advisory_ingest {

namespace {

// Gathers keys, and hands on those that are not known as rows for the log.
class RowMaker {
public:
    // Without an index, or in an empty log, none is known.
    RowMaker(const Stream &stream, Relation log, LedgerIndex *index,
             FunctionRef<void(HeapTuple)> store)
        : stream_(stream), log_(log), index_(RelationGetNumberOfBlocks(log) > 0 ? index : nullptr),
          store_(store) {}

    // A key that the table holds twice may be logged twice, which does no harm. One that it holds
    // thousands of times would slow every probe for it.
    void read(std::span<const Oid> tables) {
        RecentKeys recent(shape_);
        scan_keys(stream_, tables, [&](Key key, int64 digest) {
            if (!recent.is_repeat(key))
                add(key, digest);
        });
        flush();
    }

private:
    static constexpr size_t max_keys = 8192;
    static constexpr size_t max_bytes = size_t{1} << 20;

    void add(Key key, int64 digest) {
        in_context(pending_, [&] {
            for (size_t i = 0; i < key.size(); i++)
                keys_[count_][i] =
                    datumCopy(key[i], shape_.columns[i].by_value, shape_.columns[i].length);
        });
        digests_[count_++] = digest;
        bytes_ += shape_.size(key);
        if (count_ == max_keys || bytes_ >= max_bytes)
            flush();
    }

    void flush() {
        in_scratch(pending_, [&] {
            store_unknown({keys_.values.first(count_ * keys_.width), keys_.width});
        });
        count_ = bytes_ = 0;
    }

    // A key in doubt counts as unknown, since its writer may roll back.
    void store_unknown(Keys keys) const {
        TimestampTz time = GetCurrentTimestamp();
        const TimestampTz cutoff = stream_.retention.cutoff(time);
        const LookUp found = index_ != nullptr ? LookUp::in_index(*index_, keys) : LookUp{};
        for (const std::optional<Appearance> &latest : found.latest)
            if (latest)
                time = latest->time_after(time);

        LogWriter writer(log_, shape_, {time, false, true}, scan_has_digests(stream_), keys.size());
        for (size_t i = 0; i < keys.size(); i++) {
            if (index_ != nullptr && found.known_since(i, cutoff))
                continue;
            if (!writer.has_room_for(keys[i]))
                store_(writer.form_row());
            writer.add(keys[i], digests_[i]);
        }
        if (writer.pending() > 0)
            store_(writer.form_row());
    }

    const Stream &stream_;
    Relation log_;
    LedgerIndex *index_;
    FunctionRef<void(HeapTuple)> store_;
    KeyShape shape_ = stream_.storage.shape;
    Keys keys_ = Keys::make(max_keys, shape_.width());
    std::span<int64> digests_ = allocate<int64>(max_keys);
    size_t count_ = 0;
    size_t bytes_ = 0;
    MemoryContext pending_ = create_scratch_context();
};

// As CREATE INDEX CONCURRENTLY does, and without making any new writer wait.
void wait_for_writers(std::span<const Oid> tables) {
    const std::span<LOCKTAG> tags = allocate<LOCKTAG>(tables.size());
    List *list = NIL;
    for (size_t i = 0; i < tables.size(); i++) {
        SET_LOCKTAG_RELATION(tags[i], MyDatabaseId, tables[i]);
        list = lappend(list, &tags[i]);
    }
    WaitForLockersMultiple(list, ShareLock, false);
}

// The procedure holds it across its commits.
LOCKTAG learning_lock(const Stream &stream) {
    LOCKTAG tag;
    SET_LOCKTAG_OBJECT(tag, MyDatabaseId, RelationRelationId, stream.storage.log, 0);
    return tag;
}

// One run of the procedure.
class Learning {
public:
    explicit Learning(LedgerName name) : name_(name) {}

    void run() {
        in_step([&] { read_keys(); });
        while (!rows_.is_exhausted())
            in_step([&] { log_some_keys(); });
        unlock();
        if (!is_first_time_)
            return;
        // A dump reads definitions as they are now, but keys as of its snapshot.
        if (may_commit())
            WaitForOlderSnapshots(ReadNextTransactionId(), false);
        in_step([&] { let_calls_in(); });
    }

    void close() {
        unlock();
        rows_.close();
    }

private:
    void unlock() {
        if (const std::optional<LOCKTAG> tag = std::exchange(lock_, std::nullopt))
            LockRelease(&*tag, ShareLock, true);
    }

    template <typename Step>
    void in_step(Step step) {
        run_and_commit([&] { in_scratch(scratch_, step); });
    }

    const Stream &stream() const { return Stream::named(CStringGetTextDatum(name_.name)); }

    // Changes with whatever would make the rows that have been read wrong for the stream.
    static uint64 version_of(const Stream &stream) {
        const LedgerStorage &storage = stream.storage;
        uint64 version = mix(storage.source.hashing_version,
                             {storage.log, storage.source.file, stream.require_target().table()});
        for (const ColumnType &column : storage.key_types)
            version = mix(version, {column.type, static_cast<uint64>(column.typmod)});
        return version;
    }

    const Stream &unchanged_stream() const {
        const Stream &now = stream();
        if (version_of(now) != version_)
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream \"%s\" was changed while it was learning its keys", name_.name),
                    errhint("Call advisory_ingest.learn_keys() again."));
        return now;
    }

    // The lock keeps out vacuum, which the wait would include, and changes to the set of tables.
    void read_keys() {
        const Oid target = definition_to_change(name_).target;
        if (!OidIsValid(target))
            stream().require_target();
        require_owner(target);
        const Vector<Oid> tables = lock_tables_to_scan(target, ShareUpdateExclusiveLock);
        wait_for_writers(tables);

        const Stream &now = stream();
        const LOCKTAG tag = learning_lock(now);
        LockAcquire(&tag, ShareLock, true, false);
        lock_ = tag;
        version_ = version_of(now);
        is_first_time_ = now.is_learning;
        with_index(now.storage, [&](LedgerIndex &index) {
            RowMaker(now, index.log(), &index, [&](HeapTuple row) {
                rows_.write(*row);
            }).read(tables);
        });
    }

    void log_some_keys() {
        with_index(unchanged_stream().storage, [&](LedgerIndex &index) {
            BulkLoad load(index);
            do {
                HeapTuple row = rows_.read();
                load.add(row);
                pfree(row);
            } while (!rows_.is_exhausted() && !load.is_full());
            load.finish();
        });
    }

    void let_calls_in() const {
        LedgerDefinition definition = definition_to_change(name_);
        unchanged_stream();
        definition.set("learning", nullptr);
        with_fixed_search_path([&] { definition.store(); });
    }

    LedgerName name_;
    RowFile rows_;
    std::optional<LOCKTAG> lock_; // the session's
    uint64 version_ = 0;
    bool is_first_time_ = false;
    MemoryContext scratch_ = create_scratch_context();
};

} // namespace

// Nobody else can see the new stream, so its index is built afterwards, in one go.
void learn_target_keys(const Stream &stream) {
    Relation log = table_open(stream.storage.log, AccessExclusiveLock);
    Relation pages = index_open(stream.storage.pages.index, NoLock);
    IndexPages(pages).discard();
    index_close(pages, NoLock);

    const auto store = [&](HeapTuple row) { append_to_log(log, row); };
    RowMaker(stream, log, nullptr, store)
        .read(lock_tables_to_scan(stream.require_target().table(), ShareLock));
    table_close(log, NoLock);
    stream.open_ledger().close();
}

void learn_keys_of(Oid table, const LedgerDefinition &definition) {
    const Vector<Oid> tables = lock_tables_to_scan(table, ShareLock);
    if (!may_have_rows(tables))
        return;
    as_role(owner_of(definition.log), [&] {
        const Stream &stream = Stream::named(CStringGetTextDatum(definition.name));
        with_index(stream.storage, [&](LedgerIndex &index) {
            BulkLoad load(index);
            RowMaker(stream, index.log(), &index, [&](HeapTuple row) {
                load.add(row);
                if (load.is_full())
                    load.finish();
            }).read(tables);
            load.finish();
        });
    });
}

void lock_out_learning(const Stream &stream) {
    const LOCKTAG tag = learning_lock(stream);
    LockAcquire(&tag, RowExclusiveLock, false, false);
}

void learn_keys(LedgerName name) {
    // Not on the stack, where a change just before an error's jump could be lost.
    auto &learning = *create<Learning>(name);
    PG_TRY();
    { learning.run(); }
    PG_FINALLY();
    { learning.close(); }
    PG_END_TRY();
}

} // namespace advisory_ingest
