#include "counter/stock.h"

#include "counter/deposit.h"
#include "counter/holds.h"

namespace advisory_ingest {

namespace {

bool has_gate(std::span<const Shard> shards) {
    return !shards.empty() && shards[0].number == gate_shard;
}

class Withdrawal {
public:
    Withdrawal(ShardTable &table, const Line &line)
        : table_(table), counter_(table.counter()), product_(line.product), amount_(line.amount) {}

    bool is_short() {
        if (sufficient_own_shard())
            return false;
        const Total missing = amount_ - table_.units_up_to(product_, amount_);
        if (missing <= 0 || !table_.open_holds() || !expired_holds_for(missing).empty())
            return false;
        confirm_refusal();
        return true;
    }

    bool run() {
        MemoryContext scratch = create_scratch_context();
        Outcome outcome = Outcome::again;
        while (outcome == Outcome::again)
            in_scratch(scratch, [&] { outcome = attempt(); });
        MemoryContextDelete(scratch);
        if (outcome == Outcome::refused)
            confirm_refusal();
        return outcome == Outcome::taken;
    }

    // The row that run() took from, as it was. Nothing if it went by way of the gate or a hold.
    std::optional<Shard> source() const { return source_; }
    // Whether later takes would be slow if it left the other expired holds where they are.
    bool wants_sweep() const { return wants_sweep_; }

private:
    enum class Outcome { taken, refused, again };

    bool suffices(const Shard &shard) const {
        return Total{shard.value} + (shard.number == gate_shard ? counter_.initial : 0) >= amount_;
    }

    std::optional<Shard> sufficient_own_shard() {
        const std::optional<Shard> own = table_.busy_own_shard(product_);
        return own && suffices(*own) ? own : std::nullopt;
    }

    // A transaction with one snapshot must not be refused units that it can see.
    void confirm_refusal() {
        if (IsolationUsesXactSnapshot() && table_.total_in_transaction(product_) >= amount_)
            table_.raise_serialization_failure();
    }

    Outcome take_from(const Shard &shard) {
        table_.update(product_, shard, shard.value - amount_);
        counter_.last_taken_from = shard.number;
        source_ = shard;
        return Outcome::taken;
    }

    // Some that have that many units in all, or none.
    Vector<Hold> expired_holds_for(Total missing) {
        Vector<Hold> holds;
        table_.holds().visit_due(product_, GetCurrentTimestamp(), [&](const Hold &hold) {
            holds.push_back(hold);
            missing -= hold.amount;
            return missing > 0;
        });
        return missing > 0 ? Vector<Hold>() : holds;
    }

    Outcome take_from(const Hold &hold) {
        return_holds(table_, product_, {&hold, 1}, amount_);
        // Each search of a transaction steps over all the holds that it has deleted.
        const TransactionId self = GetTopTransactionId();
        wants_sweep_ = std::exchange(counter_.last_returner, self) == self ||
                       ++counter_.holds_taken_from % calls_per_sweep == 0;
        return Outcome::taken;
    }

    // For shards that lack that many units.
    Outcome try_expired_holds(std::span<const Shard> shards, Total missing) {
        constexpr int small_holds_to_pass = 64;
        HoldTable &holds = table_.holds();
        std::optional<Hold> found;
        bool is_locked = false;
        int passed = 0;
        holds.visit_due(product_, GetCurrentTimestamp(), [&](const Hold &hold) {
            missing -= hold.amount;
            if (hold.amount < amount_ || is_after_snapshot(hold.writer))
                return missing > 0 || ++passed < small_holds_to_pass;
            found = hold;
            is_locked = holds.lock_if_free(hold);
            return !is_locked;
        });
        if (found)
            return is_locked || holds.lock_version(*found, LockWaitBlock) ? take_from(*found)
                                                                          : Outcome::again;
        if (missing > 0)
            return Outcome::refused;
        return lock_gate(table_, product_, shards) ? gather(false) : Outcome::again;
    }

    // With the gate held. False if the expired holds lack that many units too.
    bool return_expired_holds(Total missing) {
        const Vector<Hold> wanted = expired_holds_for(missing);
        Vector<Hold> locked;
        for (const Hold &hold : wanted) {
            CHECK_FOR_INTERRUPTS();
            if (table_.holds().lock_unless_changed(hold))
                locked.push_back(hold);
        }
        return_holds(table_, product_, locked);
        wants_sweep_ = true;
        return !wanted.empty();
    }

    // How many rows could each serve another take like this one.
    int32 useful_width(std::span<const Shard> shards) const {
        return static_cast<int32>(
            std::clamp<Total>(table_.total_of(shards) / amount_ - 1, 1, counter_.shards));
    }

    bool is_too_narrow(std::span<const Shard> shards) const {
        return std::ranges::count_if(shards, [&](const Shard &shard) { return suffices(shard); }) <=
               useful_width(shards) / 2;
    }

    Outcome attempt() {
        CHECK_FOR_INTERRUPTS();
        table_.look_again();
        if (const std::optional<Shard> own = sufficient_own_shard())
            return take_from(*own);
        if (const std::optional<Shard> usual = table_.find(product_, counter_.last_taken_from);
            usual && suffices(*usual) && table_.lock_if_free(*usual))
            return take_from(*usual);

        const std::span<const Shard> shards = table_.shards_of(product_);
        if (const Total missing = amount_ - table_.total_of(shards); missing > 0)
            return table_.open_holds() ? try_expired_holds(shards, missing) : Outcome::again;

        const Shard *busy = nullptr;
        for (size_t i = 0; i < shards.size(); i++) {
            const Shard &shard = shards[(MyProcPid + i) % shards.size()];
            if (!suffices(shard) || is_after_snapshot(shard.writer))
                continue;
            if (table_.lock_if_free(shard))
                return take_from(shard);
            busy = busy != nullptr ? busy : &shard;
        }
        if (busy != nullptr && !is_too_narrow(shards))
            return table_.lock_version(*busy, LockWaitBlock) ? take_from(*busy) : Outcome::again;

        if (!has_gate(shards) && counter_.initial >= amount_)
            return table_.insert_gate(product_, -amount_) ? Outcome::taken : Outcome::again;
        return lock_gate(table_, product_, shards) ? gather(busy != nullptr) : Outcome::again;
    }

    // With the gate held. Units are spread over more rows only after two takes contend.
    Outcome gather(bool is_contended) {
        for (;;) {
            CHECK_FOR_INTERRUPTS();
            table_.look_again();
            const std::span<const Shard> shards = table_.shards_of(product_);
            if (const Total missing = amount_ - table_.total_of(shards); missing > 0) {
                if (table_.open_holds() && !return_expired_holds(missing))
                    return Outcome::refused;
                continue;
            }
            // The gate's last holder may have done the work.
            if (has_gate(shards) && suffices(shards[0]) && !is_too_narrow(shards))
                return take_from(shards[0]);

            Vector<Shard> held;
            for (const Shard &shard : shards)
                if (const std::optional<Shard> latest = table_.lock_latest(shard))
                    held.push_back(*latest);
            // If others got there first, the units may now be in a row that is new to us.
            if (table_.total_of(held) >= amount_) {
                spread(held, std::min(useful_width(held),
                                      is_contended ? max_shards : static_cast<int32>(held.size())));
                return Outcome::taken;
            }
        }
    }

    // Replaces the held rows by rows 0 to width - 1, with all their units but the amount.
    void spread(std::span<const Shard> held, int32 width) {
        Total left = table_.total_of(held) - amount_;
        size_t next = 0;
        const auto write = [&](int32 number, int64 value) {
            for (; next < held.size() && held[next].number < number; next++)
                table_.remove(held[next]);
            if (next < held.size() && held[next].number == number)
                table_.update(product_, held[next++], value);
            else
                table_.insert(product_, number, value);
        };

        for (int32 number = 0; number < width; number++) {
            const auto share =
                static_cast<int64>(std::min<Total>(left / (width - number), max_small_value));
            write(number, number == gate_shard ? share - counter_.initial : share);
            left -= share;
        }
        if (!fits_bigint(left))
            counter_.raise_overflow(product_);
        if (left > 0 || std::ranges::any_of(held, &Shard::is_large))
            write(first_large_shard + gate_shard, static_cast<int64>(left));
        for (const Shard &shard : held.subspan(next))
            table_.remove(shard);
    }

    ShardTable &table_;
    const Counter &counter_;
    Datum product_;
    int64 amount_;
    std::optional<Shard> source_;
    bool wants_sweep_ = false;
};

// Units go back to the row that they came from, so that they stay spread.
void put_back(ShardTable &table, const Line &line, const std::optional<Shard> &source) {
    if (!source)
        return return_units(table, line);
    table.look_again();
    const std::optional<Shard> shard = table.find(line.product, source->number);
    if (!shard)
        elog(ERROR, "could not find an updated shard");
    table.update(line.product, *shard, source->value);
}

} // namespace

bool lock_gate(ShardTable &table, Datum product, std::span<const Shard> shards) {
    return has_gate(shards) ? table.lock_latest(shards[0]).has_value()
                            : table.insert_gate(product, 0);
}

bool is_any_short(ShardTable &table, std::span<const Line> lines) {
    table.look_again();
    return std::ranges::any_of(
        lines, [&](const Line &line) { return Withdrawal(table, line).is_short(); });
}

bool withdraw(ShardTable &table, std::span<const Line> lines) {
    Vector<std::optional<Shard>> sources;
    Vector<Datum> to_sweep;
    for (const Line &line : lines) {
        Withdrawal withdrawal(table, line);
        if (!withdrawal.run())
            break;
        sources.push_back(withdrawal.source());
        if (withdrawal.wants_sweep())
            to_sweep.push_back(line.product);
    }
    if (sources.size() == lines.size()) {
        for (const Datum product : to_sweep)
            sweep_holds(table, product);
        return true;
    }
    for (size_t i = 0; i < sources.size(); i++) {
        CHECK_FOR_INTERRUPTS();
        put_back(table, lines[i], sources[i]);
    }
    return false;
}

} // namespace advisory_ingest
