// A call's inputs, converted to the stream's types.
#pragma once

#include "stream/rejects.h"
#include "stream/stream.h"

namespace advisory_ingest {

// One event for each input that could be read, in input order.
struct Events {
    std::span<uint32> inputs;
    Keys keys;
    std::span<int64> digests; // empty if there is nothing to compare
    Rows rows;

    // Without rejects, the first bad input raises its error.
    static Events read(const Stream &stream, const Inputs &inputs, Rejects *rejects);
    size_t size() const { return inputs.size(); }
    void keep_first(size_t count);
    // Removes the events of the marked inputs, and returns how many those were.
    size_t remove(std::span<const bool> marked_inputs);
};

} // namespace advisory_ingest
