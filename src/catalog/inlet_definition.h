// How an inlet is recorded: as a foreign table whose options name its stream.
#pragma once

#include "catalog/ledger_definition.h"

namespace advisory_ingest {

inline constexpr const char *inlet_server = "advisory_ingest_inlets";

struct InletDefinition {
    Oid table;
    const char *stream = "";
    bool is_raw = false;

    // Nothing if the relation is no inlet, or is gone.
    static std::optional<InletDefinition> find(Oid relation);
    // Raises unless the relation is an inlet.
    static InletDefinition of(Oid relation);
    // Those that have the stream's owner. Anybody can make one for a stream by hand, and it then
    // does for them what calls do.
    static Vector<InletDefinition> of_stream(const LedgerDefinition &stream);
};

} // namespace advisory_ingest
