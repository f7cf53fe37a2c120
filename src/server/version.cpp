#include "server/catalog.h"

namespace advisory_ingest {

void require_updated_extension() {
    static bool is_updated = false;
    // pg_upgrade carries the objects over as they are, and they are updated afterwards.
    if (is_updated || IsBinaryUpgrade)
        return;

    const CatalogRows<FormData_pg_extension> extension{ExtensionRelationId, ExtensionOidIndexId,
                                                       Anum_pg_extension_oid,
                                                       get_extension_oid("advisory_ingest", false)};
    extension.for_each([](const auto &, HeapTuple row) {
        const char *installed = TextDatumGetCString(
            uncached_field(ExtensionRelationId, row, Anum_pg_extension_extversion));
        if (strcmp(installed, EXTENSION_VERSION) != 0)
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("extension \"advisory_ingest\" needs ALTER EXTENSION advisory_ingest "
                           "UPDATE"),
                    errdetail("The database has version %s, and the library is version %s.",
                              installed, EXTENSION_VERSION));
        // An update by this transaction can still be rolled back.
        is_updated = !TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(row->t_data));
    });
}

// Symbols that only the functions of 0.1.0 name. Without them those would fail with no word of the
// update, and pg_upgrade would refuse the database.
#define RETIRED_FUNCTION(name)                                                                     \
    SQL_FUNCTION(name) {                                                                           \
        elog(ERROR, "function " #name " is not part of this version");                             \
    }

RETIRED_FUNCTION(advisory_ingest_duplicated_keys)
RETIRED_FUNCTION(advisory_ingest_guard_ddl)
RETIRED_FUNCTION(advisory_ingest_oldest_first)
RETIRED_FUNCTION(ledger_check_key_type)
RETIRED_FUNCTION(ledger_prune_one)
RETIRED_FUNCTION(ledger_registry_changed)
RETIRED_FUNCTION(ledger_state)
RETIRED_FUNCTION(stream_learn_target_keys)

} // namespace advisory_ingest
