// What a command has dropped, for an event trigger on sql_drop.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

struct DroppedObject {
    std::string_view type;      // as pg_event_trigger_dropped_objects() words it
    Oid id;                     // for a column, of its table
    bool was_named;             // by the command itself
    Vector<const char *> names; // the schema, the table or index, and the column or trigger
};

// Only the columns, indexes and triggers.
Vector<DroppedObject> dropped_objects();

} // namespace advisory_ingest
