// The inputs of one call that a stream with on_error = 'reject' sets aside.
#pragma once

#include "catalog/ledger_definition.h"
#include "keys/arguments.h"
#include "server/statement.h"

namespace advisory_ingest {

// The errors that are an event's own fault. A deadlock, a cancel or a refused privilege is not: the
// same event could succeed the next time.
bool is_fault_of_row(int sqlstate);
// While reading an event, so are an unknown field and a key or a nesting past the limit.
bool is_fault_of_input(int sqlstate);

class Rejects {
public:
    static Statement *prepare_insert(LedgerName stream, Oid owner, Dependencies &dependencies);

    void add(size_t input, const ErrorData &error);
    // Writes them, in input order. Either argument may be missing.
    void store(Statement &insert, Oid owner, const Argument *keys, const Argument *payloads);

private:
    struct Reject {
        size_t input;
        int sqlstate;
        const char *message;
        const char *detail;
    };

    MemoryContext context_ = CurrentMemoryContext;
    Vector<Reject> rejects_;
};

} // namespace advisory_ingest
