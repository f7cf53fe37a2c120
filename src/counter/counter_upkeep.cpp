#include "counter/counter_upkeep.h"

#include "counter/dropped_products.h"
#include "counter/holds.h"
#include "counter/stock.h"

namespace advisory_ingest {

namespace {

// Bounds how long takers wait for the rows of a compaction.
constexpr size_t products_per_compaction_step = 256;

// Compaction takes this exclusively, and drop_products shared. Otherwise a product's units could be
// moved into a row that is too new for the drop to see.
LockId upkeep_lock(const Counter &counter) {
    return {LockKind::counter_shard, counter.subject.relation, PG_UINT32_MAX};
}

void fold(ShardTable &table, Datum product) {
    const std::span<const Shard> shards = table.shards_of(product);
    if (shards.size() < 2)
        return;
    Vector<Shard> held;
    for (const Shard &shard : shards)
        if (table.lock_version(shard, LockWaitSkip))
            held.push_back(shard);
    if (held.size() < 2)
        return;

    const Shard &survivor = held.back().is_large() ? held.back() : held[0];
    int64 value = survivor.value;
    for (const Shard &shard : held) {
        // Without its gate a product would have its initial units again.
        const bool is_gate = table.counter().bounded && shard.number == gate_shard;
        if (&shard == &survivor || is_gate ||
            !table.can_hold(survivor.number, Total{value} + shard.value))
            continue;
        value += shard.value;
        table.remove(shard);
    }
    table.update(product, survivor, value);
}

// This and remove_holds() return how many rows they found, locked or not.
size_t remove_shards(ShardTable &table, std::span<const Shard> shards) {
    for (const Shard &shard : shards)
        if (const std::optional<Shard> latest = table.lock_latest(shard))
            table.remove(*latest);
    return shards.size();
}

size_t remove_holds(ShardTable &table, Datum product) {
    Vector<Hold> holds;
    table.holds().visit_due(product, DT_NOEND, [&](const Hold &hold) {
        holds.push_back(hold);
        return true;
    });
    for (const Hold &hold : holds) {
        CHECK_FOR_INTERRUPTS();
        if (table.holds().lock_unless_changed(hold))
            table.holds().remove(hold);
    }
    return holds.size();
}

// A transaction whose first row is not committed yet counts as coming after the drop.
bool drop_product(ShardTable &table, Datum product) {
    const auto look = [&] {
        CHECK_FOR_INTERRUPTS();
        table.look_again();
        return table.shards_of(product);
    };
    std::span<const Shard> shards = look();
    for (bool may_wait = !table.counter().bounded; !may_wait && !shards.empty(); shards = look())
        may_wait = lock_gate(table, product, shards);

    const bool had_total = !shards.empty();
    if (!table.counter().bounded)
        remove_shards(table, shards);
    // Those for whom we wait can move units from a shard to a new hold, or the other way.
    else if (had_total)
        while (remove_holds(table, product) + remove_shards(table, shards) > 0)
            shards = look();
    return had_total;
}

} // namespace

std::optional<Datum> compact_some(const Counter &counter, std::optional<Datum> after) {
    std::span<const Datum> products;
    with_shards(counter, [&](ShardTable &table) {
        locks::acquire(upkeep_lock(counter));
        table.look_again();
        products = table.products_after(after, products_per_compaction_step);
        MemoryContext scratch = create_scratch_context();
        for (const Datum product : products) {
            for (bool has_more = counter.bounded; has_more;)
                in_scratch(scratch, [&] { has_more = sweep_holds(table, product); });
            table.look_again();
            fold(table, product);
        }
        MemoryContextDelete(scratch);
    });
    return products.size() == products_per_compaction_step ? std::optional(products.back())
                                                           : std::nullopt;
}

int64 drop_products(const Counter &counter, const Argument &products) {
    Vector<Line> lines;
    // The product's type can be a domain, whose checks are the owner's code.
    as_owner(counter.owner, [&] {
        for (const Datum product : counter.read_products(products))
            lines.push_back({product, 0});
    });

    Vector<Datum> dropped;
    with_shards(counter, [&](ShardTable &table) {
        hold_off_deposits(counter);
        if (counter.bounded)
            table.open_holds();
        locks::acquire(upkeep_lock(counter), ShareLock);
        dropped.reserve(lines.size());
        MemoryContext scratch = create_scratch_context();
        for (const Line &line : merge_lines(counter, lines))
            in_scratch(scratch, [&] {
                if (drop_product(table, line.product))
                    dropped.push_back(line.product);
            });
        MemoryContextDelete(scratch);
    });
    note_drops(counter, dropped);
    return static_cast<int64>(dropped.size());
}

} // namespace advisory_ingest
