// Typed allocation in the current memory context.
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

} // namespace advisory_ingest
