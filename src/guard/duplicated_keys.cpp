#include "guard/duplicated_keys.h"

#include "engine/bloom_filter.h"

namespace advisory_ingest::guard {

namespace {

// A row takes at least this much of a page, so the first filter has a byte or more for each.
constexpr uint64 least_row_bytes = 32;

using Filter = BloomFilter<std::span<uint64>, 4>;

Filter allocate_filter(uint64 bytes) {
    return {allocate_zeroed<uint64>(std::clamp<uint64>(bytes / sizeof(uint64), 1, PG_UINT32_MAX))};
}

// Notes in a filter every hash that comes more than once, and a few others.
class RepeatFinder {
public:
    RepeatFinder(uint64 bytes, Filter repeats) : seen_(allocate_filter(bytes)), repeats_(repeats) {}

    void add(uint64 hash) {
        waiting_[count_++] = hash;
        if (count_ == waiting_.size())
            look_up_waiting();
    }
    void finish() {
        look_up_waiting();
        pfree(seen_.words.data());
    }

private:
    // Done together, the cache misses overlap.
    void look_up_waiting() {
        for (const uint64 hash : std::span(waiting_).first(std::exchange(count_, 0))) {
            if (seen_.may_contain(hash))
                repeats_.add(hash);
            seen_.add(hash);
        }
    }

    Filter seen_;
    Filter repeats_;
    std::array<uint64, 256> waiting_{};
    size_t count_ = 0;
};

// Keys with their hashes. They are stored many to a tuple, which is several times cheaper.
class KeysAside {
public:
    KeysAside(TupleDesc key, int kilobytes)
        : key_(key), chunk_description_(CreateTemplateTupleDesc(1)),
          chunks_(tuplestore_begin_heap(false, false, kilobytes)) {
        TupleDescInitEntry(chunk_description_, 1, nullptr, BYTEAOID, -1, 0);
        initStringInfo(&chunk_);
        chunk_.len = VARHDRSZ;
    }

    void add(uint64 hash, IndexKey key) {
        Header header{hash, 0};
        for (int i = 0; i < key_->natts; i++)
            header.bytes += datumEstimateSpace(key[i].value, key[i].isnull, column(i).attbyval,
                                               column(i).attlen);
        enlargeStringInfo(&chunk_, static_cast<int>(std::min<size_t>(sizeof header + header.bytes,
                                                                     MaxAllocSize)));
        char *end = chunk_.data + chunk_.len;
        memcpy(end, &header, sizeof header);
        end += sizeof header;
        for (int i = 0; i < key_->natts; i++)
            datumSerialize(key[i].value, key[i].isnull, column(i).attbyval, column(i).attlen, &end);
        chunk_.len = static_cast<int>(end - chunk_.data);
        if (chunk_.len >= chunk_bytes)
            store_chunk();
    }

    // Calls visit(hash, IndexKey) for the keys that the filter may contain, and frees all.
    template <typename Visit>
    void drain(const Filter &wanted, Visit visit) {
        store_chunk();
        MemoryContext scratch = create_scratch_context();
        TupleTableSlot *slot = MakeSingleTupleTableSlot(chunk_description_, &TTSOpsMinimalTuple);
        while (tuplestore_gettupleslot(chunks_, true, false, slot)) {
            CHECK_FOR_INTERRUPTS();
            slot_getallattrs(slot);
            char *chunk = DatumGetPointer(slot->tts_values[0]);
            Header header{};
            for (char *at = VARDATA_ANY(chunk); at < chunk + VARSIZE_ANY(chunk);
                 at += header.bytes) {
                memcpy(&header, at, sizeof header);
                at += sizeof header;
                if (wanted.may_contain(header.hash))
                    in_scratch(scratch, [&] { visit(header.hash, restore(at)); });
            }
        }
        ExecDropSingleTupleTableSlot(slot);
        MemoryContextDelete(scratch);
        tuplestore_end(chunks_);
    }

private:
    static constexpr int chunk_bytes = 16 * 1024;

    struct [[gnu::packed]] Header {
        uint64 hash;
        uint32 bytes;
    };

    const FormData_pg_attribute &column(int i) const { return *TupleDescAttr(key_, i); }

    void store_chunk() {
        SET_VARSIZE(chunk_.data, chunk_.len);
        Datum value = PointerGetDatum(chunk_.data);
        bool is_null = false;
        tuplestore_putvalues(chunks_, chunk_description_, &value, &is_null);
        chunk_.len = VARHDRSZ;
    }

    IndexKey restore(char *from) const {
        const std::span<NullableDatum> key = allocate<NullableDatum>(key_->natts);
        for (NullableDatum &part : key)
            part.value = datumRestore(&from, &part.isnull);
        return key;
    }

    TupleDesc key_;
    TupleDesc chunk_description_;
    Tuplestorestate *chunks_;
    StringInfoData chunk_; // a bytea in the making
};

IndexKey copy_of_key(TupleDesc description, IndexKey key) {
    const std::span<NullableDatum> result = copy_of(key);
    for (int i = 0; std::cmp_less(i, key.size()); i++)
        if (const auto *column = TupleDescAttr(description, i); !key[i].isnull)
            result[i].value = datumCopy(key[i].value, column->attbyval, column->attlen);
    return result;
}

// Counts the copies of the first key of each hash, for as many hashes as fit in its memory.
class Tally {
public:
    Tally(const KeyRules &rules, TupleDesc key, size_t bytes)
        : rules_(rules), key_(key), bytes_(bytes) {
        HASHCTL control{};
        control.keysize = sizeof(uint64);
        control.entrysize = sizeof(Count);
        control.hcxt = memory_;
        counts_ =
            hash_create("copies of keys", 1024, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
    }

    // A key is taken either every time or never.
    bool take(uint64 hash, IndexKey key) {
        bool is_known = false;
        auto *count = static_cast<Count *>(
            hash_search(counts_, &hash, is_full_ ? HASH_FIND : HASH_ENTER, &is_known));
        if (count == nullptr || (is_known && !rules_.same(count->seen.key, key)))
            return false;
        if (!is_known) {
            count->seen = {in_context(memory_, [&] { return copy_of_key(key_, key); }), 0};
            is_full_ = MemoryContextMemAllocated(memory_, true) > bytes_;
        }
        count->seen.copies++;
        return true;
    }

    // Calls visit(Duplicate) for the keys that came more than once, and frees all.
    template <typename Visit>
    void drain(Visit visit) const {
        HASH_SEQ_STATUS scan;
        hash_seq_init(&scan, counts_);
        while (const auto *count = static_cast<Count *>(hash_seq_search(&scan)))
            if (count->seen.copies > 1)
                visit(count->seen);
        MemoryContextDelete(memory_);
    }

private:
    struct Count {
        uint64 hash;
        Duplicate seen;
    };

    const KeyRules &rules_;
    TupleDesc key_;
    size_t bytes_;
    MemoryContext memory_ = create_scratch_context();
    HTAB *counts_;
    bool is_full_ = false;
};

// The key's columns, and then its copies.
TupleDesc with_copies(TupleDesc key) {
    TupleDesc row = CreateTemplateTupleDesc(key->natts + 1);
    for (AttrNumber number = 1; number <= key->natts; number++)
        TupleDescCopyEntry(row, number, key, number);
    TupleDescInitEntry(row, static_cast<AttrNumber>(row->natts), nullptr, INT8OID, -1, 0);
    return row;
}

Tuplesortstate *begin_sort(Relation index, TupleDesc row, int kilobytes) {
    const int width = IndexRelationGetNumberOfKeyAttributes(index);
    const std::span<AttrNumber> columns = allocate<AttrNumber>(width);
    std::iota(columns.begin(), columns.end(), 1);
    const std::span<Oid> less = allocate<Oid>(width);
    for (size_t i = 0; i < less.size(); i++)
        less[i] = get_opfamily_member(index->rd_opfamily[i], index->rd_opcintype[i],
                                      index->rd_opcintype[i], BTLessStrategyNumber);
    return tuplesort_begin_heap(row, width, columns.data(), less.data(), index->rd_indcollation,
                                allocate_zeroed<bool>(width).data(), kilobytes, nullptr,
                                TUPLESORT_NONE);
}

} // namespace

DuplicatedKeys::DuplicatedKeys(const IndexedTable &table)
    : rules_(table.index()), description_(with_copies(table.key_description())),
      unsorted_(MakeSingleTupleTableSlot(description_, &TTSOpsVirtual)),
      sorted_(MakeSingleTupleTableSlot(description_, &TTSOpsMinimalTuple)),
      sorted_key_(allocate<NullableDatum>(description_->natts - 1)) {
    const uint64 memory = uint64{1024} * maintenance_work_mem;
    const uint64 filter_bytes = std::min(table.bytes() / least_row_bytes, memory / 2);
    const Filter repeats = allocate_filter(filter_bytes / 4);
    RepeatFinder finder(filter_bytes, repeats);
    KeysAside aside(table.key_description(), static_cast<int>(memory * 3 / 8 / 1024));
    table.for_each_key([&](IndexKey key) {
        const uint64 hash = rules_.hash(key, 0);
        finder.add(hash);
        aside.add(hash, key);
    });
    finder.finish();

    // These share the half of the memory that the first filter could have.
    Tally tally(rules_, description_, memory / 8);
    sort_ = begin_sort(table.index(), description_, maintenance_work_mem / 4);
    aside.drain(repeats, [&](uint64 hash, IndexKey key) {
        if (!tally.take(hash, key))
            sort_later({key, 1});
    });
    tally.drain([&](const Duplicate &duplicate) { sort_later(duplicate); });
    pfree(repeats.words.data());
    tuplesort_performsort(sort_);
    upcoming_ = next_sorted();
}

void DuplicatedKeys::close() const {
    ExecDropSingleTupleTableSlot(unsorted_);
    ExecDropSingleTupleTableSlot(sorted_);
    tuplesort_end(sort_);
    MemoryContextDelete(scratch_);
    MemoryContextDelete(group_memory_);
}

void DuplicatedKeys::sort_later(const Duplicate &part) const {
    ExecClearTuple(unsorted_);
    *std::ranges::transform(part.key, unsorted_->tts_values, &NullableDatum::value).out =
        Int64GetDatum(part.copies);
    *std::ranges::transform(part.key, unsorted_->tts_isnull, &NullableDatum::isnull).out = false;
    tuplesort_puttupleslot(sort_, ExecStoreVirtualTuple(unsorted_));
}

// The key lasts until the next call.
Duplicate DuplicatedKeys::next_sorted() const {
    CHECK_FOR_INTERRUPTS();
    if (!tuplesort_gettupleslot(sort_, true, false, sorted_, nullptr))
        return {};
    slot_getallattrs(sorted_);
    for (size_t i = 0; i < sorted_key_.size(); i++)
        sorted_key_[i] = {sorted_->tts_values[i], sorted_->tts_isnull[i]};
    return {sorted_key_, DatumGetInt64(sorted_->tts_values[sorted_key_.size()])};
}

std::optional<Duplicate> DuplicatedKeys::next() {
    while (!upcoming_.key.empty()) {
        MemoryContextReset(group_memory_);
        Duplicate group{
            in_context(group_memory_, [&] { return copy_of_key(description_, upcoming_.key); }), 0};
        for (bool is_same = true; is_same;) {
            group.copies += upcoming_.copies;
            upcoming_ = next_sorted();
            in_scratch(scratch_, [&] { is_same = rules_.same(group.key, upcoming_.key); });
        }
        if (group.copies > 1)
            return group;
    }
    return std::nullopt;
}

} // namespace advisory_ingest::guard
