// What a command has done, for an event trigger that fires after it.
//
// A name in the command cannot simply be looked up again: by then it can mean another table.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// The relation or trigger that the command has altered or created. InvalidOid if it skipped its
// work.
Oid altered_object(const Node *command);
// The server does not report it, so this raises if the name has come to mean another.
Oid attached_partition(Oid parent, const AlterTableCmd &action);

struct DroppedObject {
    std::string_view type;      // as pg_event_trigger_dropped_objects() words it
    Oid id;                     // for a column, of its table
    bool was_named;             // by the command itself
    Vector<const char *> names; // the schema, the table or index, and the column or trigger

    // Of a trigger. InvalidOid if it is gone too.
    Oid table() const { return get_relname_relid(names[1], get_namespace_oid(names[0], true)); }
};

// Only the tables, columns, indexes and triggers.
Vector<DroppedObject> dropped_objects();

} // namespace advisory_ingest
