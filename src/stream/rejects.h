// The inputs of one call that a stream with on_error = 'reject' sets aside.
#pragma once

#include "catalog/ledger_definition.h"
#include "server/statement.h"
#include "stream/inputs.h"

namespace advisory_ingest {

// The errors that are an event's own fault. A deadlock, a cancel or a refused privilege is not: the
// same event could succeed the next time.
bool is_fault_of_row(int sqlstate);
// While reading an event, any other is: a type's input function can raise whatever it likes.
bool is_fault_of_input(int sqlstate);

class Rejects {
public:
    static Statement *prepare_insert(LedgerName stream, Oid owner, Dependencies &dependencies);

    // A copy of what is kept of an error.
    static const ErrorData *brief(const ErrorData &error);
    void add(size_t input, const ErrorData &error);
    // Writes them, in input order.
    void store(Statement &insert, Oid owner, const Inputs &inputs);

private:
    struct Reject {
        size_t input;
        const ErrorData *error;
    };

    MemoryContext context_ = CurrentMemoryContext;
    Vector<Reject> rejects_;
};

} // namespace advisory_ingest
