// Reading keys from a call's arguments.
#pragma once

#include "keys/arguments.h"
#include "keys/conversion.h"
#include "keys/keys.h"

namespace advisory_ingest {

inline constexpr size_t max_key_bytes = size_t{64} * 1024;

// Converts and checks keys of given column types. A key of several columns comes as a row or as a
// record literal. Lasts as long as the memory context in which it was made.
class KeyReader {
public:
    explicit KeyReader(std::span<const ColumnType> columns);

    size_t width() const { return parts_.size(); }

    void read(const Argument &keys, size_t index, std::span<Datum> key) const;
    Keys read_all(const Argument &keys) const;
    // Refuses a converted key that is too large.
    void check_size(Key key, const Position &position) const;

private:
    void read_row(Datum row, const Position &position, std::span<Datum> key) const;

    std::span<Conversion> parts_;
    std::span<int16> lengths_;
    bool takes_rows_;
    Conversion *literal_to_row_ = nullptr;
};

} // namespace advisory_ingest
