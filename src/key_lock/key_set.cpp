#include "key_lock/key_set.h"

#include "keys/hash_sort.h"
#include "keys/key_reader.h"

namespace advisory_ingest {

namespace {

// As many as choose the server's partition and its list of free entries.
constexpr int partition_bits = 5;
constexpr size_t keys_between_resets = 256;

KeyLock lock_with_hash(uint64 hash) {
    const LOCKTAG tag = KeyLock{0, hash}.id().tag();
    return {uint64{LockTagHashCode(&tag)} << (64 - partition_bits) | hash >> partition_bits, hash};
}

// Keys are compared as bytes, which would make two locks of values that their type takes for equal.
void require_bytewise_equality(const Argument &keys) {
    const Oid type = getBaseType(keys.type);
    if (keys.is_row || (TypeCategory(type) == TYPCATEGORY_STRING && type >= FirstUnpinnedObjectId))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("a value of type %s cannot be a key of a lock", format_type_be(keys.type)),
                errdetail("One value could have several spellings as text."),
                errhint("Convert it to text in one spelling, with lower() for example."));
}

// Calls visit with the hash of each key's text.
template <typename Visit>
void hash_keys(const Argument &keys, uint64 seed, Visit visit) {
    require_bytewise_equality(keys);
    const KeyReader reader(std::array{ColumnType{TEXTOID}});
    MemoryContext scratch = create_scratch_context();
    in_context(scratch, [&] {
        keys.for_each([&](size_t index) {
            if (index % keys_between_resets == 0)
                MemoryContextReset(scratch);
            Datum key = 0;
            reader.read(keys, index, {&key, 1});
            visit(hash_of(bytes_of(key), seed));
        });
    });
    MemoryContextDelete(scratch);
}

} // namespace

std::optional<std::span<KeyLock>> key_locks_of(const Argument &keys, uint64 namespace_hash,
                                               size_t limit) {
    const std::span<KeyLock> locks = allocate<KeyLock>(std::min(keys.size(), 2 * limit));
    size_t count = 0;
    bool too_many = false;
    const auto drop_repeats = [&] {
        sort_by_hash(locks.first(count), 64);
        count -= std::ranges::unique(locks.first(count)).size();
        too_many = count > limit;
    };
    hash_keys(keys, namespace_hash, [&](uint64 hash) {
        if (!too_many && count == locks.size())
            drop_repeats();
        if (!too_many)
            locks[count++] = lock_with_hash(hash);
    });
    if (!too_many)
        drop_repeats();
    return too_many ? std::nullopt : std::optional(locks.first(count));
}

} // namespace advisory_ingest
