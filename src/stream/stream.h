// What a connection knows of a stream.
#pragma once

#include "ledger/ledger.h"
#include "stream/row_reader.h"

namespace advisory_ingest {

struct Stream {
    Subject subject;
    LedgerStorage storage;
    Retention retention;
    bool compares_payloads; // on_mismatch = 'error'
    KeyReader *key_reader;
    Conversion *to_jsonb;
    Target *target;           // null if it is for keys only
    RowReader *row_reader;    // likewise
    Statement *insert_reject; // null unless on_error = 'reject'

    // Locks it for the transaction. The caller checks rights.
    static const Stream &named(Datum name);

    Ledger open_ledger() const { return {storage, subject, retention}; }
    Target &require_target() const;
    // The digest of a value of the payload column.
    int64 digest_of_payload(NullableDatum payload) const;
};

} // namespace advisory_ingest
