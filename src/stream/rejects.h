// The inputs of one call that a stream with on_error = 'reject' sets aside.
#pragma once

#include "stream/stream.h"

namespace advisory_ingest {

// The errors that are an event's own fault. A deadlock, a cancel or a refused privilege is not: the
// same event could succeed the next time.
bool is_fault_of_row(int sqlstate);
// While reading an event, any other is: a type's input function can raise whatever it likes.
bool is_fault_of_input(int sqlstate);

// What a reject's key and payload are, as its column sent_as says.
enum class SentAs {
    event,  // a key and a payload
    claim,  // a key and a fingerprint
    object, // a JSON object
    row     // an inlet's: see row_text.h
};
const char *spell(SentAs way);
std::optional<SentAs> parse_sent_as(std::string_view word);

class Rejects {
public:
    struct Reject {
        size_t input;
        const ErrorData *error;
        bool is_permitted; // its row was read, and the sender has the right to insert it
    };

    // Raises unless the table is there, and is that role's.
    static Oid lock_table(LedgerName stream, Oid owner);
    static Statement *prepare_insert(LedgerName stream, Oid owner, Dependencies &dependencies);

    // A copy of what is kept of an error.
    static const ErrorData *brief(const ErrorData &error);
    void add(size_t input, const ErrorData &error, bool is_permitted = false);
    std::span<const Reject> all() const { return rejects_; }
    // Writes them, in input order.
    void store(const Stream &stream, const Inputs &inputs);

private:
    MemoryContext context_ = CurrentMemoryContext;
    Vector<Reject> rejects_;
};

} // namespace advisory_ingest
