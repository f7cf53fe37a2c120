#include "counter/takes.h"

#include "counter/deposit.h"
#include "counter/dropped_products.h"
#include "counter/holds.h"
#include "counter/stock.h"
#include "counter/take_state.h"
#include "server/random.h"

namespace advisory_ingest {

namespace {

using Phase = TakeState::Phase;

// One line of a cart.
struct Take {
    TakeState state;              // as the call found it
    std::optional<int64> written; // the mark that the call gave its key, which it then owns
    std::optional<Hold> row;      // of an open hold

    void store(const Cart &cart, size_t line, const TakeState &outcome) const {
        if (written)
            outcome.store(cart.ledger, cart.keys[line], *written);
    }
};

// next_mark(line, state) tells what to write, if anything.
template <typename NextMark>
std::span<Take> revise(const Cart &cart, NextMark next_mark) {
    const std::span<Take> takes = allocate<Take>(cart.lines.size());
    cart.ledger.revise(cart.keys, [&](size_t line, const KeyStatus &status) {
        const TakeState state = TakeState::read(cart.ledger, cart.keys[line], status);
        takes[line] = {state, next_mark(line, state), std::nullopt};
        return takes[line].written;
    });
    return takes;
}

bool is_any(std::span<const Take> takes, Phase phase) {
    return std::ranges::any_of(takes, [&](const Take &take) { return take.state.phase == phase; });
}

// Finds out from its row what has become of a hold. An open one is locked if the call owns its key,
// and an expired one is returned.
void settle_hold(const Cart &cart, size_t line, Take &take, ShardTable &table, TimestampTz now) {
    const Key key = cart.keys[line];
    const bool is_open = take.state.deadline > now;
    HoldTable &holds = table.holds();
    for (;;) {
        table.look_again();
        const std::optional<Hold> row = holds.find(key, take.state.deadline);
        if (!row)
            break;
        if (is_after_snapshot(row->writer))
            table.raise_serialization_failure();
        if ((take.written || !is_open) && !holds.lock_version(*row, LockWaitBlock))
            continue;
        take.state = {is_open ? Phase::held : Phase::expired, row->asked, row->amount,
                      take.state.deadline};
        if (is_open)
            take.row = row;
        else
            return_holds(table, key[0], {&*row, 1});
        return;
    }

    take.state.phase = Phase::expired;
    if (take.written)
        return;
    // A confirmation or release may have taken the row since we read the key.
    const KeyStatus latest = cart.ledger.peek(key_of_kind(key, RequestKind::take))[0];
    if (const TakeState state = TakeState::read(cart.ledger, key, latest);
        state.phase == Phase::taken || state.phase == Phase::released)
        take.state = state;
}

void settle_holds(const Cart &cart, std::span<Take> takes, ShardTable &table, TimestampTz now) {
    MemoryContext scratch = create_scratch_context();
    for (size_t line = 0; line < takes.size(); line++)
        if (takes[line].state.phase == Phase::held)
            in_scratch(scratch, [&] { settle_hold(cart, line, takes[line], table, now); });
    MemoryContextDelete(scratch);
}

// These keys are ours, so this waits for no transaction.
void undo_claims(const Cart &cart, std::span<const Take> takes) {
    const auto has_limit = [&](size_t line) { return takes[line].state.kept != PG_INT64_MAX; };
    cart.ledger.forget(
        cart.keys.those([&](size_t line) { return takes[line].written && !has_limit(line); }));
    for (size_t line = 0; line < takes.size(); line++)
        if (has_limit(line))
            takes[line].store(cart, line, takes[line].state);
}

void require_same_cart(const Cart &cart, std::span<const Take> takes) {
    for (size_t line = 0; line < takes.size(); line++) {
        const TakeState &state = takes[line].state;
        if (state.asked == cart.lines[line].amount)
            continue;
        const bool is_known = state.phase != Phase::absent;
        const char *product = value_as_text(cart.lines[line].product, cart.counter.product.type);
        ereport(ERROR, errcode(errcode_payload_mismatch),
                errmsg("counter \"%s\" has seen this request id with another %s",
                       cart.counter.subject.name, is_known ? "amount" : "cart"),
                is_known
                    ? errdetail("It took " INT64_FORMAT " of product %s.", state.asked, product)
                    : errdetail("That cart did not have product %s.", product));
    }
}

// The answer to a cart of which the ledger knew some lines, and has just claimed the others.
TakeAnswer answer_again(const Cart &cart, std::span<Take> takes) {
    if (is_any(takes, Phase::held))
        with_shards(cart.counter, [&](ShardTable &table) {
            settle_holds(cart, takes, table, GetCurrentTimestamp());
        });
    if (!is_any(takes, Phase::released) && !is_any(takes, Phase::expired)) {
        require_same_cart(cart, takes);
        return TakeAnswer::already_taken;
    }
    // A release can come before its take, and is remembered for longer.
    undo_claims(cart, takes);
    return is_any(takes, Phase::released) ? TakeAnswer::released : TakeAnswer::expired;
}

// The lines have what was granted.
void insert_holds(const Cart &cart, std::span<const Line> lines, TimestampTz deadline,
                  ShardTable &table) {
    MemoryContext scratch = create_scratch_context();
    for (size_t i = 0; i < lines.size(); i++)
        in_scratch(scratch, [&] {
            CHECK_FOR_INTERRUPTS();
            if (random_below(calls_per_sweep) == 0)
                sweep_holds(table, lines[i].product);
            table.holds().insert(cart.keys[i], deadline, lines[i].amount, cart.lines[i].amount);
        });
    MemoryContextDelete(scratch);
}

int64 release_hold(const Cart &cart, Take &take, int64 keep) {
    int64 units = 0;
    with_shards(cart.counter, [&](ShardTable &table) {
        settle_hold(cart, 0, take, table, GetCurrentTimestamp());
        if (!take.row || take.row->amount <= keep)
            return;
        units = take.row->amount - keep;
        return_holds(table, cart.lines[0].product, {&*take.row, 1}, keep);
        if (keep > 0)
            table.holds().insert(cart.keys[0], take.state.deadline, keep, take.row->asked);
    });
    return units;
}

// False if the product has been dropped since the take.
bool give_back(const Cart &cart, const Line &line) {
    bool is_due = false;
    with_shards(cart.counter, [&](ShardTable &table) {
        hold_off_drops(cart.counter);
        is_due = !was_dropped_since(table, cart.ledger, cart.keys);
        if (is_due)
            deposit(table, {&line, 1});
    });
    return is_due;
}

} // namespace

TakeAnswer take_cart(const Cart &cart, std::optional<TimestampTz> deadline) {
    // The ledger is read second. The other way round, a twin of this request could commit in
    // between and leave us to report that its own units were refused.
    bool is_short = false;
    with_shards(cart.counter,
                [&](ShardTable &table) { is_short = is_any_short(table, cart.lines); });
    if (is_short && std::ranges::none_of(cart.ledger.peek(cart.keys), &KeyStatus::was_known))
        return TakeAnswer::refused;

    // A partial release that came first leaves the take only what it keeps.
    const auto granted = [&](size_t line, const TakeState &before) {
        const int64 asked = cart.lines[line].amount;
        return TakeState{deadline ? Phase::held : Phase::taken, asked, std::min(asked, before.kept),
                         deadline.value_or(0)};
    };
    const std::span<Take> takes = revise(cart, [&](size_t line, const TakeState &state) {
        return state.phase == Phase::absent ? std::optional(granted(line, state).mark())
                                            : std::nullopt;
    });
    if (std::ranges::any_of(takes, [](const Take &take) { return !take.written; })) {
        cart.ledger.count_outcomes(0, takes.size());
        return answer_again(cart, takes);
    }

    const std::span<Line> lines = copy_of(cart.lines);
    for (size_t i = 0; i < lines.size(); i++)
        lines[i].amount = granted(i, takes[i].state).kept;
    bool is_taken = false;
    with_shards(cart.counter, [&](ShardTable &table) {
        is_taken = withdraw(table, lines);
        if (is_taken && deadline)
            insert_holds(cart, lines, *deadline, table);
    });
    if (!is_taken) {
        undo_claims(cart, takes);
        return TakeAnswer::refused;
    }
    for (size_t i = 0; i < takes.size(); i++)
        takes[i].store(cart, i, granted(i, takes[i].state));
    if (!deadline)
        note_takes(cart.ledger, cart.keys);
    cart.ledger.count_outcomes(takes.size(), 0);
    return TakeAnswer::taken;
}

TakeAnswer confirm_cart(const Cart &cart) {
    TakeAnswer answer = TakeAnswer::confirmed;
    with_shards(cart.counter, [&](ShardTable &table) {
        HoldTable &holds = table.holds();
        table.look_again();
        const TimestampTz now = GetCurrentTimestamp();
        const std::span<Take> takes =
            revise(cart, [&](size_t line, const TakeState &state) -> std::optional<int64> {
                // This is how a concurrent take learns that it was missed.
                if (state.phase == Phase::absent && IsolationIsSerializable())
                    return state.mark();
                if (state.phase != Phase::held || state.deadline <= now)
                    return std::nullopt;
                // A guess, which saves a second row in the log if it is right.
                const std::optional<Hold> row = holds.find(cart.keys[line], state.deadline);
                return row ? TakeState{Phase::taken, row->asked, row->amount}.mark() : state.mark();
            });
        settle_holds(cart, takes, table, now);

        answer = is_any(takes, Phase::released)  ? TakeAnswer::released
                 : is_any(takes, Phase::expired) ? TakeAnswer::expired
                 : is_any(takes, Phase::absent)  ? TakeAnswer::unknown
                                                 : TakeAnswer::confirmed;
        for (size_t line = 0; line < takes.size(); line++) {
            CHECK_FOR_INTERRUPTS();
            Take &take = takes[line];
            if (take.row && answer == TakeAnswer::confirmed) {
                holds.remove(*take.row);
                take.state.phase = Phase::taken;
            }
            take.store(cart, line, take.state);
        }
        if (answer == TakeAnswer::confirmed)
            note_takes(cart.ledger,
                       cart.keys.those([&](size_t line) { return takes[line].row.has_value(); }));
    });
    return answer;
}

int64 release_line(const Cart &cart, int64 keep) {
    const auto reduced = [&](TakeState state) {
        state.phase = keep == 0 ? Phase::released : state.phase;
        state.kept = keep;
        return state;
    };
    // Repeating a release need not write, nor prolong the memory of it.
    Take &take = revise(cart, [&](size_t, const TakeState &state) {
        return state.kept > keep ? std::optional(reduced(state).mark()) : std::nullopt;
    })[0];
    if (!take.written)
        return 0;
    if (take.state.is_hold())
        return release_hold(cart, take, keep);

    const Line line{cart.lines[0].product,
                    take.state.phase == Phase::taken ? take.state.kept - keep : 0};
    if (line.amount > 0 && !give_back(cart, line)) {
        // What it kept would be remembered for longer than the drop.
        take.store(cart, 0, {Phase::released});
        return 0;
    }
    take.store(cart, 0, reduced(take.state));
    if (line.amount > 0 && keep > 0)
        note_takes(cart.ledger, cart.keys);
    return line.amount;
}

} // namespace advisory_ingest
