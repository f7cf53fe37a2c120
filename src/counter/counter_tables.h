// Creating a counter's tables and views. Statements need a fixed search_path.
#pragma once

#include "catalog/ledger_definition.h"

namespace advisory_ingest {

// For a definition that has its ledger and its settings.
void create_counter_tables(LedgerDefinition &counter);

// Gives a bounded counter of 0.1.0 what holds need, unless it has that.
void add_holds(LedgerName name);

} // namespace advisory_ingest
