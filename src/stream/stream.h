// What a connection knows of a stream.
#pragma once

#include "keys/key_reader.h"
#include "ledger/ledger.h"
#include "stream/target_table.h"

namespace advisory_ingest {

struct Stream {
    Subject subject;
    LedgerStorage storage;
    Retention retention;
    bool compares_payloads; // on_mismatch = 'error'
    KeyReader *key_reader;
    Conversion *to_jsonb;
    Target *target;           // null if it is for keys only
    Statement *insert_reject; // null unless on_error = 'reject'
    bool is_learning;         // learn_keys() has yet to finish
    bool index_stands_in;     // meanwhile, the target refuses a key that it holds

    // Locks it for the transaction. The caller checks rights.
    static const Stream &named(Datum name);
    // Likewise, but raises unless the caller may claim its keys.
    static const Stream &to_use(Datum name);

    Ledger open_ledger() const { return {storage, subject, retention}; }
    // Raises if a call could take a key that the target holds for a new one.
    void require_learned(bool makes_rows) const;
    Target &require_target() const;
    // The digest of a value of the payload column.
    int64 digest_of_payload(NullableDatum payload) const;
};

} // namespace advisory_ingest
