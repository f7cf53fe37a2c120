// Typed allocation in the current memory context, and the containers that live there.
#pragma once

#include "server/postgres.h"

namespace advisory_ingest {

// An error jumps over C++ frames and frees whole contexts, so no destructor would ever run.
template <typename T>
inline constexpr bool needs_no_destructor = std::is_trivially_destructible_v<T>;

// The elements are uninitialised unless flags has MCXT_ALLOC_ZERO.
template <typename T>
std::span<T> allocate(size_t count, int flags = 0) {
    static_assert(needs_no_destructor<T> && alignof(T) <= MAXIMUM_ALIGNOF);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer.
    void *memory = palloc_extended(mul_size(count, sizeof(T)), MCXT_ALLOC_HUGE | flags);
    return {static_cast<T *>(memory), count};
}

template <typename T>
std::span<T> allocate_zeroed(size_t count) {
    return allocate<T>(count, MCXT_ALLOC_ZERO);
}

template <typename T>
std::span<T> copy_of(std::span<const T> source) {
    std::span<T> copy = allocate<T>(source.size());
    std::ranges::copy(source, copy.begin());
    return copy;
}

template <typename T, typename... Arguments>
T *create(Arguments &&...arguments) {
    return new (allocate<T>(1).data()) T{std::forward<Arguments>(arguments)...};
}

// A growing array. It stays in the context that is current at its first growth.
template <typename T>
class Vector {
public:
    Vector() = default;
    Vector(std::initializer_list<T> values) { append(values); }

    void reserve(size_t capacity) {
        if (capacity <= storage_.size())
            return;
        if (storage_.empty())
            storage_ = allocate<T>(capacity);
        else
            storage_ = {static_cast<T *>(repalloc_huge(data(), mul_size(capacity, sizeof(T)))),
                        capacity};
    }
    void push_back(const T &value) {
        if (size_ == storage_.size())
            reserve(std::max<size_t>(8, size_ * 2));
        storage_[size_++] = value;
    }
    void append(std::span<const T> values) {
        if (size_ + values.size() > storage_.size())
            reserve(std::max(size_ + values.size(), size_ * 2));
        std::ranges::copy(values, end());
        size_ += values.size();
    }
    void pop_back() { size_--; }
    void truncate(size_t size) { size_ = size; }
    void clear() { size_ = 0; }

    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    T *data() const { return storage_.data(); }
    T *begin() const { return data(); }
    T *end() const { return data() + size_; }
    T &back() const { return storage_[size_ - 1]; }
    T &operator[](size_t index) const { return storage_[index]; }

private:
    std::span<T> storage_;
    size_t size_ = 0;
};

// What function(item) gives for each item.
template <typename Items, typename Function>
auto mapped(const Items &items, Function function) {
    Vector<std::remove_cvref_t<decltype(std::invoke(function, *std::begin(items)))>> results;
    results.reserve(std::size(items));
    for (auto &item : items)
        results.push_back(std::invoke(function, item));
    return results;
}

template <typename Items, typename Value, typename Field = std::identity>
bool contains(const Items &items, const Value &value, Field field = {}) {
    return std::ranges::find(items, value, field) != std::end(items);
}

// The items of a server's list of pointers, which must not change while they are in use.
template <typename T = Node>
std::span<T *const> items(const List *list) {
    static_assert(sizeof(ListCell) == sizeof(T *)); // NOLINT(bugprone-sizeof-expression)
    return {reinterpret_cast<T *const *>(list_head(list)), static_cast<size_t>(list_length(list))};
}

inline Vector<Oid> oids(const List *list) {
    return mapped(std::span(list_head(list), list_length(list)), &ListCell::oid_value);
}

// Runs body with context current, and returns what it returns.
template <typename Body>
auto in_context(MemoryContext context, Body body) {
    MemoryContext previous = MemoryContextSwitchTo(context);
    if constexpr (std::is_void_v<decltype(body())>) {
        body();
        MemoryContextSwitchTo(previous);
    } else {
        auto result = body();
        MemoryContextSwitchTo(previous);
        return result;
    }
}

// Has callback(argument) called before the context's memory is freed.
inline void on_reset(MemoryContext context, MemoryContextCallbackFunction callback,
                     void *argument) {
    in_context(context, [&] {
        MemoryContextRegisterResetCallback(
            context, create<MemoryContextCallback>(callback, argument, nullptr));
    });
}

inline MemoryContext create_scratch_context() {
    return AllocSetContextCreate(CurrentMemoryContext, "advisory_ingest scratch",
                                 ALLOCSET_DEFAULT_SIZES);
}

// Runs body and frees all that it allocated.
template <typename Body>
void in_scratch(MemoryContext scratch, Body body) {
    in_context(scratch, body);
    MemoryContextReset(scratch);
}

template <typename Body>
void in_scratch(Body body) {
    MemoryContext scratch = create_scratch_context();
    in_context(scratch, body);
    MemoryContextDelete(scratch);
}

// Its entries start with their key, and have no padding in that.
template <typename Entry, typename Key = Entry>
HTAB *create_hash_table(MemoryContext context) {
    HASHCTL layout{};
    layout.keysize = sizeof(Key);
    layout.entrysize = sizeof(Entry);
    layout.hcxt = context;
    return hash_create("advisory_ingest table", 16, &layout, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

// The visit may remove the entry that it is given.
template <typename Entry, typename Visit>
void for_each_entry(HTAB *table, Visit visit) {
    HASH_SEQ_STATUS scan;
    hash_seq_init(&scan, table);
    while (auto *entry = static_cast<Entry *>(hash_seq_search(&scan)))
        visit(*entry);
}

} // namespace advisory_ingest
