#include "guard/rows_in_flight.h"

void advisory_ingest::guard::RowInFlight::unlock() const {
    if (!lock)
        return;
    ResourceOwner current = std::exchange(CurrentResourceOwner, owner);
    locks::release(*lock);
    CurrentResourceOwner = current;
}

namespace advisory_ingest::guard::rows_in_flight {

namespace {

// Outer statements come first. No row outlives its resource owner, and so its transaction.
Vector<RowInFlight> rows;

bool same_name(const KeyedTable &left, const KeyedTable &right) {
    return strcmp(left.subject().name, right.subject().name) == 0;
}

bool same_guard(const KeyedTable &left, const KeyedTable &right) {
    return left.table() == right.table() && same_name(left, right);
}

// Removes the innermost row that matches.
template <typename Matches>
std::optional<RowInFlight> take(Matches matches) {
    for (RowInFlight *row = rows.end(); row != rows.begin();) {
        if (!matches(*--row))
            continue;
        const RowInFlight taken = *row;
        std::copy(row + 1, rows.end(), row);
        rows.pop_back();
        return taken;
    }
    return std::nullopt;
}

template <typename Matches>
void drop_all(Matches matches) {
    while (const std::optional<RowInFlight> row = take(matches))
        row->unlock();
}

void end_of_statement(void *statement) {
    drop_all([&](const RowInFlight &row) { return row.statement == statement; });
}

// After an error, the statement's memory can outlast its locks.
void end_of_resource_owner(ResourceReleasePhase phase, bool, bool, void *) {
    if (phase == RESOURCE_RELEASE_BEFORE_LOCKS)
        drop_all([](const RowInFlight &row) { return row.owner == CurrentResourceOwner; });
}

} // namespace

void watch(MemoryContext statement) {
    on_reset(statement, end_of_statement, statement);
}

void add(const RowInFlight &row) {
    if (rows.data() == nullptr) {
        in_context(TopMemoryContext, [] { rows.reserve(8); });
        RegisterResourceReleaseCallback(end_of_resource_owner, nullptr);
    }
    rows.push_back(row);
    for (RowInFlight &outer : std::span(rows).first(rows.size() - 1)) {
        if (same_guard(*outer.table, *row.table))
            // A transaction's locks do not hold up its own nested statements.
            outer.needs_recheck = true;
        else if (outer.partition == row.partition && same_name(*outer.table, *row.table))
            // Guards at two levels, in two schemas: take_stored() cannot tell their rows apart.
            outer.needs_recheck = rows.back().needs_recheck = true;
    }
}

std::optional<RowInFlight> take_previous(const RowInFlight &next) {
    return take([&](const RowInFlight &row) {
        return row.statement == next.statement && same_guard(*row.table, *next.table);
    });
}

std::optional<RowInFlight> take_stored(Oid partition, std::string_view guard) {
    return take([&](const RowInFlight &row) {
        return row.partition == partition && row.table->subject().name == guard;
    });
}

} // namespace advisory_ingest::guard::rows_in_flight
