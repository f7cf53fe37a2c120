#include "ledger/prune.h"

#include "ledger/rebuild.h"
#include "server/catalog.h"
#include "server/statement.h"

namespace advisory_ingest {

namespace {

// Bounds how long deletions stay uncommitted.
constexpr size_t items_per_step = 4096;

// Nothing unless the caller owns the ledger and it expires keys.
std::optional<Retention> retention_of(Oid log) {
    const std::optional<LedgerDefinition> definition = own_ledger_of(log);
    if (!definition || (*definition)["remember"] == nullptr)
        return std::nullopt;
    return Retention::of(*definition);
}

struct Pruning {
    Oid log_id;
    IfBusy if_busy;

    // Calls clear(sweep, item) for each item below count(log).
    template <typename Count, typename Clear>
    void in_steps(Count count, Clear clear) const {
        for (std::optional<size_t> next = 0; next;)
            run_and_commit([&] { next = step(*next, count, clear); });
    }

    // Returns the item at which to go on, if any. The setting can change between commits.
    template <typename Count, typename Clear>
    std::optional<size_t> step(size_t first, Count count, Clear clear) const {
        const TimestampTz now = GetCurrentTimestamp();
        const std::optional<Retention> retention = retention_of(log_id);
        Relation log = retention ? try_table_open(log_id, RowExclusiveLock) : nullptr;
        if (log == nullptr)
            return std::nullopt;
        std::optional<size_t> next;
        with_index(LedgerStorage::cached_for(log_id), [&](LedgerIndex &index) {
            const Sweep sweep{index, *retention, retention->cutoff(now), if_busy};
            const size_t total = count(log);
            const size_t end = std::min(total, first + items_per_step);
            MemoryContext scratch = create_scratch_context();
            for (size_t item = first; item < end; item++)
                in_scratch(scratch, [&] { clear(sweep, item); });
            MemoryContextDelete(scratch);
            next = end < total ? std::optional(end) : std::nullopt;
        });
        table_close(log, NoLock);
        return next;
    }
};

} // namespace

std::optional<LedgerDefinition> own_ledger_of(Oid log) {
    const std::optional<LedgerDefinition> definition = LedgerDefinition::of_log(log);
    return definition && has_privs_of_role(GetUserId(), owner_of(log)) &&
                   owner_of(definition->pages) == owner_of(log)
               ? definition
               : std::nullopt;
}

void prune(std::span<const Oid> logs, IfBusy if_busy) {
    Vector<PostponedRow> postponed;
    postponed.reserve(1); // here, where it outlasts the steps
    for (const Oid log : logs) {
        const Pruning pruning{log, if_busy};
        postponed.clear();
        pruning.in_steps([](Relation table) { return RelationGetNumberOfBlocks(table); },
                         [&](Sweep sweep, size_t block) {
                             sweep.postponed = &postponed;
                             sweep.clear_block(block);
                         });
        if (postponed.empty())
            continue;
        std::ranges::sort(postponed, {}, &PostponedRow::claimed_at);
        const auto clear_postponed = [&] {
            pruning.in_steps(
                [&](Relation) { return postponed.size(); },
                [&](const Sweep &sweep, size_t row) { sweep.clear_row(postponed[row].address); });
        };
        clear_postponed();
        if (std::ranges::all_of(postponed, &PostponedRow::has_whole_keys))
            continue;
        // To the end of the pass that is under way, and through one more.
        pruning.in_steps(
            [](Relation table) {
                return 2 * (RelationGetNumberOfBlocks(table) / Sweep::blocks_per_search + 1);
            },
            [](const Sweep &sweep, size_t) { sweep.search_for_oldest(); });
        clear_postponed();
    }
}

} // namespace advisory_ingest
