// Inserting a batch without the rows that its target refuses.
//
// The good rows must go in as if the bad ones had not been sent: in one statement, since a row can
// refer to a later one. So the search for bad rows is only a trial, which is undone. The batch then
// goes in without them, and their keys leave nothing in the ledger.
//
// Most errors come while the statement is at the bad row, which its progress then tells. Foreign
// keys and AFTER triggers raise theirs at its end, and those rows are found by halving.
#pragma once

#include "stream/batch.h"

namespace advisory_ingest {

void accept_what_fits(Batch &batch);

} // namespace advisory_ingest
