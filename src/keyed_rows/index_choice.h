// Which index get-or-create and upserts go by, and which columns identify a row.
#pragma once

#include "server/memory.h"

namespace advisory_ingest::keyed_rows {

// The columns that tell the older of two rows with one key: the id, or else the primary key.
struct RowIdentity {
    AttrNumber id = InvalidAttrNumber; // the integer primary key, or else the one serial column
    Vector<AttrNumber> columns;

    static RowIdentity of(Relation table);
};

// Whether a primary key that is the id may serve as the key.
enum class IdAsKey : uint32 { never, if_alone };

// The table's one guard, or else its one unique index other than the id's. Raises if in doubt.
Oid choose_index(Relation table, const RowIdentity &identity, IdAsKey id_as_key = IdAsKey::never);

} // namespace advisory_ingest::keyed_rows
