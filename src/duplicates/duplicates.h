// Finding the keys of an index that several rows hold, with a query that reads the table.
//
// An index that a change of collation has damaged would hide the very rows that are sought, so the
// query may use none. The index's expressions are the code of the table's owner, so a caller who
// could act as that role runs it as the owner.
#pragma once

#include "server/memory.h"

namespace advisory_ingest {

// An index's key as pieces of SQL over its table. They assume only pg_catalog on the search path.
struct KeySql {
    // Raises unless it is a B-tree index. Locks the table as a query would.
    explicit KeySql(Oid index);

    struct Column {
        Oid type; // that the operator class takes
        const char *value;
        const char *less;
        const char *equal;
    };
    Oid table;
    Vector<Column> columns;
    const char *predicate;
    bool nulls_distinct;
    Vector<AttrNumber> columns_read; // 0 stands for the whole row
};

// Adds (key as text, copies) to the result for each key, in order, and the key's columns if it
// has room for them. Raises unless the caller may read the key in every row.
void find_duplicates(Oid index, const ReturnSetInfo &result);

// How many rows a clean-up would remove now, whatever the transaction's snapshot.
int64 count_duplicate_rows(Oid index);

// Runs a statement as the table's owner if the caller could act as that role, and otherwise as the
// caller. Returns the number of rows.
uint64 run_as_owner(Oid table, const char *statement, const char *search_path);

} // namespace advisory_ingest
