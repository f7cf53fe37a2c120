#include "counter/holds.h"

#include "counter/deposit.h"

namespace advisory_ingest {

namespace {

constexpr size_t holds_per_sweep = 4 * calls_per_sweep;

} // namespace

void return_holds(ShardTable &table, Datum product, std::span<const Hold> holds, int64 kept) {
    Total units = -Total{kept};
    for (const Hold &hold : holds) {
        CHECK_FOR_INTERRUPTS();
        table.holds().remove(hold);
        units += hold.amount;
    }
    if (!fits_bigint(units))
        table.counter().raise_overflow(product);
    if (units > 0)
        return_units(table, {product, static_cast<int64>(units)});
}

bool sweep_holds(ShardTable &table, Datum product) {
    HoldTable &holds = table.holds();
    table.look_again();
    Vector<Hold> locked;
    holds.visit_due(product, GetCurrentTimestamp(), [&](const Hold &hold) {
        if (holds.lock_if_free(hold))
            locked.push_back(hold);
        return locked.size() < holds_per_sweep;
    });
    return_holds(table, product, locked);
    return locked.size() == holds_per_sweep;
}

} // namespace advisory_ingest
