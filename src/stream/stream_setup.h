// Creating, changing and dropping streams. All of these need a fixed search_path.
#pragma once

#include "ledger/ledger_setup.h"

namespace advisory_ingest {

// The definition has the settings and the target, but no tables yet. The key's type is for a stream
// without a target.
void create_stream(const LedgerDefinition &wanted, std::optional<Oid> key_type, bool learns);
// Checks the settings, and makes the tables that they call for.
void store_stream(const LedgerDefinition &stream);
// Likewise, with that table as the target. Unless it learns, the caller vouches for the keys there.
void retarget_stream(LedgerDefinition stream, Oid table, bool learns);
void reset_stream(const LedgerDefinition &stream);
void drop_stream(LedgerName name);

// The key log takes a domain's base type, as ALTER DOMAIN refuses one that is stored in arrays.
KeyType key_type_of(Oid table, const char *column);
// Adds the columns that the table lacked in 0.1.0.
void update_rejects_table(const LedgerDefinition &stream);
// Turns row security on for the keys and the rejects, if the target has it. With no policy, that
// shows nothing to those who read through pg_read_all_data or default privileges.
void copy_row_security(const LedgerDefinition &stream);

} // namespace advisory_ingest
