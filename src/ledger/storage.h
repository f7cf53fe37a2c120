// The relations of one ledger, checked.
//
//   <kind>_<name>_log         the key log
//   <kind>_<name>_log_idx     the sealed runs; follows the log's inserts, rewrites and vacuums
//   <kind>_<name>_pages       an empty unlogged table with the definition; INSERT on it is the
//                             right to claim keys
//   <kind>_<name>_pages_idx   the tail, and the filter of the runs
#pragma once

#include "catalog/ledger_definition.h"
#include "hash_index/page_format.h"
#include "keys/conversion.h"
#include "keys/keys.h"
#include "locking/claim.h"

namespace advisory_ingest {

inline IndexSource index_source(Relation log, KeyShape shape) {
    return {shape.hashing_version(), compat::file_number(log)};
}

// The index that holds the runs; InvalidOid unless it is there, and the log has no other.
Oid index_of_log(Oid log);

struct LedgerPages {
    Oid table;
    Oid index; // locked
    Oid owner;

    // Nothing if they are not there, as in the middle of a restore.
    static std::optional<LedgerPages> of(Relation log);
    // InvalidOid unless the table has its index, and no other. Takes no lock.
    static Oid index_of(Oid table);
    bool belong_to(Relation log) const { return owner == log->rd_rel->relowner; }
    void require_belonging_to(Relation log) const;
};

[[noreturn]] void raise_permission_denied(const Subject &subject);

struct LedgerStorage {
    Oid log;
    Oid log_index;
    LedgerPages pages;
    KeyShape shape;
    std::span<const ColumnType> key_types;
    IndexSource source;

    // For a cached object. Raises unless everything is as a ledger needs it.
    static LedgerStorage load(Oid log, Dependencies &dependencies);
    static const LedgerStorage &cached_for(Oid log);

    // Both raise insufficient_privilege.
    void require_claim_right(const Subject &subject) const;
    void require_ownership(const Subject &subject) const;
};

} // namespace advisory_ingest
