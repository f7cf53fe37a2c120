#include "counter/deposit.h"

namespace advisory_ingest {

namespace {

// False if the row is out of reach or the amount does not fit in it. The caller owns the number.
bool add_to_row(ShardTable &table, const Line &line, int32 number) {
    const std::optional<Shard> shard = table.find(line.product, number);
    const Total value = Total{shard ? shard->value : 0} + line.amount;
    if (!table.can_hold(number, value))
        return number < first_large_shard && add_to_row(table, line, first_large_shard + number);
    if (!shard)
        table.insert(line.product, number, static_cast<int64>(value));
    else if (table.lock_version(*shard, LockWaitSkip))
        table.update(line.product, *shard, static_cast<int64>(value));
    else
        return false;
    return true;
}

bool add_as_owner(ShardTable &table, const Line &line, int32 number) {
    const Counter &counter = table.counter();
    const int32 row_number = counter.bounded ? max_shards + number : number;
    if (row_number >= first_large_shard)
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("counter \"%s\" has no free shard", counter.subject.name));

    const LockId ownership{LockKind::counter_shard, counter.subject.relation,
                           static_cast<uint32>(number)};
    const bool was_owned = locks::is_held(ownership);
    if (!was_owned) {
        if (locks::try_acquire(ownership) == LOCKACQUIRE_NOT_AVAIL)
            return false;
        // To see what the last owner has inserted.
        table.look_again();
    }
    const bool added = add_to_row(table, line, row_number);
    if (added)
        counter.last_owned = number;
    if (!was_owned && added)
        locks::count_kept(1);
    else if (!was_owned)
        locks::release(ownership);
    return added;
}

void add(ShardTable &table, const Line &line) {
    if (const std::optional<Shard> own = table.busy_own_shard(line.product);
        own && table.can_hold(own->number, Total{own->value} + line.amount))
        return table.update(line.product, *own, own->value + line.amount);

    const Counter &counter = table.counter();
    const int32 last = counter.last_owned;
    if (last >= counter.shards && add_as_owner(table, line, last))
        return;
    for (int32 step = 0;; step++) {
        CHECK_FOR_INTERRUPTS();
        if (add_as_owner(table, line,
                         step < counter.shards ? (last + step) % counter.shards : step))
            return;
    }
}

} // namespace

void deposit(ShardTable &table, std::span<const Line> lines) {
    table.look_again();
    MemoryContext scratch = create_scratch_context();
    for (const Line &line : lines)
        in_scratch(scratch, [&] {
            add(table, line);
            table.check_total(line.product);
        });
    MemoryContextDelete(scratch);
}

void return_units(ShardTable &table, const Line &line) {
    table.look_again();
    add(table, line);
}

} // namespace advisory_ingest
