// Hashing and comparing keys of any type and any number of columns.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

inline uint64 hash_of(std::string_view bytes, uint64 seed) {
    return hash_bytes_extended(reinterpret_cast<const unsigned char *>(bytes.data()),
                               static_cast<int>(bytes.size()), seed);
}

inline uint64 mix(uint64 seed, std::initializer_list<uint64> facts) {
    return hash_of({reinterpret_cast<const char *>(facts.begin()), facts.size() * sizeof(uint64)},
                   seed);
}

// One value per key column, none null or toasted. A key with only the first columns is a key of its
// own, and equals no longer one.
using Key = std::span<const Datum>;

struct KeyColumn {
    Oid type;
    Oid collation;
    int16 length;
    bool by_value;
    char alignment;
    bool bytewise; // equal values have equal bytes, so the functions are not needed
    FmgrInfo *equal_function;
    FmgrInfo *hash_function;
    bool hash_takes_seed;

    // With the type's default equality. Raises if it has none, or no hash to go with it.
    static KeyColumn of(Oid type, Oid collation);
    static std::optional<KeyColumn> try_of(Oid type, Oid collation);

    // The bytes that make up a value, without any length header. They may lie in value itself.
    std::string_view bytes(const Datum &value) const {
        if (by_value) {
            const size_t skip = std::endian::native == std::endian::big ? sizeof value - length : 0;
            return {reinterpret_cast<const char *>(&value) + skip, static_cast<size_t>(length)};
        }
        const auto *start = reinterpret_cast<const char *>(DatumGetPointer(value));
        if (length > 0)
            return {start, static_cast<size_t>(length)};
        return {VARDATA_ANY(start), VARSIZE_ANY_EXHDR(start)};
    }

    // For a value that comes from a table.
    Datum untoasted(Datum value) const {
        return length == -1 ? PointerGetDatum(PG_DETOAST_DATUM_PACKED(value)) : value;
    }

    uint64 hash(Datum value, uint64 seed) const;
    bool equal(Datum left, Datum right) const {
        return bytewise ? bytes(left) == bytes(right)
                        : DatumGetBool(FunctionCall2Coll(equal_function, collation, left, right));
    }
};

struct KeyShape {
    std::span<const KeyColumn> columns;

    size_t width() const { return columns.size(); }
    uint64 hash(Key key, uint64 seed) const {
        for (size_t i = 0; i < key.size(); i++)
            seed = columns[i].hash(key[i], seed);
        return seed;
    }
    bool equal(Key left, Key right) const {
        if (left.size() != right.size())
            return false;
        for (size_t i = 0; i < left.size(); i++)
            if (!columns[i].equal(left[i], right[i]))
                return false;
        return true;
    }
    size_t size(Key key) const {
        size_t total = 0;
        for (size_t i = 0; i < width(); i++)
            total += columns[i].bytes(key[i]).size();
        return total;
    }

    // In the current memory context.
    std::span<Datum> copy(Key key) const {
        const std::span<Datum> values = allocate<Datum>(key.size());
        for (size_t i = 0; i < key.size(); i++)
            values[i] = datumCopy(key[i], columns[i].by_value, columns[i].length);
        return values;
    }

    // Changes with anything that could change a key's hash, and so outdates stored hashes.
    uint64 hashing_version() const;
    // Those of the columns, and of all that their types are made of.
    std::span<const Oid> collations() const;
    // The relations of the row types within the key, whose fields can change under it.
    std::span<const Oid> row_types() const;
    // The key as text; one of several columns is in parentheses.
    const char *describe(Key key) const;
};

// Many keys of one shape, side by side.
struct Keys {
    std::span<Datum> values;
    size_t width;

    static Keys make(size_t count, size_t width) {
        return {allocate<Datum>(mul_size(count, width)), width};
    }
    size_t size() const { return values.size() / width; }
    std::span<Datum> operator[](size_t index) const { return values.subspan(index * width, width); }

    // A copy of those for which is_wanted(index).
    template <typename IsWanted>
    Keys those(IsWanted is_wanted) const {
        Vector<Datum> wanted;
        for (size_t index = 0; index < size(); index++)
            if (is_wanted(index))
                for (const Datum value : (*this)[index])
                    wanted.push_back(value);
        return {{wanted.data(), wanted.size()}, width};
    }
};

// A value as its type's output function writes it.
char *value_as_text(Datum value, Oid type);

} // namespace advisory_ingest
