// What a stream is sent in one call.
#pragma once

#include "keys/row_reader.h"

namespace advisory_ingest {

// A row has cells only for the columns that were sent, as a table can have many more.
struct Rows {
    struct Extent {
        size_t begin;
        size_t end;
    };
    Vector<Cell> cells;
    Vector<Extent> extents;

    std::span<const Cell> operator[](size_t row) const {
        return {cells.begin() + extents[row].begin, cells.begin() + extents[row].end};
    }
};

// The rows of an inlet. A cell's column counts in the description, from 0.
struct InletRows {
    Relation inlet;
    const Bitmapset *columns; // all that any row has
    Rows rows;
    size_t rows_before;             // in the same statement
    const char *argument = nullptr; // for messages, if they did not come through that inlet

    Position position(size_t row) const {
        if (argument != nullptr)
            return {argument, std::nullopt};
        return {RelationGetRelationName(inlet), rows_before + row, true};
    }
};

class Rejects;

// Keys alone, keys with payloads, JSON objects in place of payloads and keys, or an inlet's rows.
struct Inputs {
    const Argument *keys = nullptr;
    const Argument *payloads = nullptr;
    const Argument *fingerprints = nullptr; // only beside keys alone
    const InletRows *inlet = nullptr;
    Rejects *rejects = nullptr; // takes the bad ones, in place of what on_error says

    size_t size() const {
        return inlet != nullptr ? inlet->rows.extents.size()
                                : (keys != nullptr ? keys : payloads)->size();
    }
    bool makes_rows() const { return payloads != nullptr || inlet != nullptr; }
    Position position(size_t input) const {
        return inlet != nullptr ? inlet->position(input)
                                : (keys != nullptr ? keys : payloads)->position(input);
    }
};

} // namespace advisory_ingest
