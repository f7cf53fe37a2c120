#include "counter/counter_requests.h"

#include "counter/deposit.h"
#include "counter/dropped_products.h"
#include "counter/stock.h"

namespace advisory_ingest {

namespace {

constexpr int64 mark_of_released = 0;

Ledger open_ledger(const Counter &counter) {
    const LedgerStorage &storage = counter.storage();
    storage.require_claim_right(counter.subject);
    return {storage, counter.subject, counter.retention};
}

std::span<Line> read_lines(const Counter &counter, const Argument &products,
                           const std::optional<Argument> &amounts, RequestKind kind) {
    if (amounts)
        products.require_same_size(*amounts);
    const std::span<const Datum> values = counter.read_products(products);
    const std::span<Line> lines = allocate<Line>(values.size());
    for (size_t i = 0; i < lines.size(); i++) {
        CHECK_FOR_INTERRUPTS();
        if (amounts && amounts->nulls[i])
            amounts->position(i).raise_null();
        const int64 amount = amounts ? DatumGetInt64(amounts->values[i]) : 1;
        if (kind == RequestKind::take && amount <= 0)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("%s must be positive, not " INT64_FORMAT,
                           amounts->position(i).describe(), amount));
        if (counter.bounded && amount < 0)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("%s must not be negative for bounded counter \"%s\"",
                           amounts->position(i).describe(), counter.subject.name),
                    errhint("Use sharded_take() to take units away."));
        lines[i] = {values[i], amount};
    }
    return lines;
}

// A single request id goes with every line.
Keys keys_of(const Counter &counter, std::span<const Line> lines, const Argument &request_ids,
             RequestKind kind) {
    const std::span<const Datum> ids = counter.request_reader->read_all(request_ids).values;
    const Keys keys = Keys::make(lines.size(), counter.bounded ? 3 : 2);
    for (size_t i = 0; i < lines.size(); i++) {
        keys[i][0] = lines[i].product;
        keys[i][1] = ids[request_ids.is_batch ? i : 0];
        if (counter.bounded)
            keys[i][2] = CharGetDatum(static_cast<char>(kind));
    }
    return keys;
}

// The answer to a cart of which the ledger knew some lines, and has just claimed the others.
TakeAnswer answer_again(const Counter &counter, Ledger &ledger, std::span<const Line> cart,
                        Keys keys, std::span<const Verdict> verdicts) {
    if (std::ranges::any_of(verdicts, [](const Verdict &verdict) {
            return verdict.was_known && verdict.mark == mark_of_released;
        })) {
        // A release can come before its take, and is remembered for longer.
        ledger.forget(keys.those([&](size_t line) { return !verdicts[line].was_known; }));
        return TakeAnswer::released;
    }
    for (size_t line = 0; line < cart.size(); line++) {
        const Verdict &verdict = verdicts[line];
        if (verdict.was_known && verdict.mark == cart[line].amount)
            continue;
        const char *product = value_as_text(cart[line].product, counter.product.type);
        ereport(ERROR, errcode(errcode_payload_mismatch),
                errmsg("counter \"%s\" has seen this request id with another %s",
                       counter.subject.name, verdict.was_known ? "amount" : "cart"),
                verdict.was_known
                    ? errdetail("It took " INT64_FORMAT " of product %s.", verdict.mark, product)
                    : errdetail("That cart did not have product %s.", product));
    }
    return TakeAnswer::already_taken;
}

TakeAnswer take_cart(const Counter &counter, Ledger &ledger, std::span<const Line> cart,
                     Keys keys) {
    // The ledger is read second. The other way round, a twin of this request could commit in
    // between and leave us to report that its own units were refused.
    bool is_short = false;
    with_shards(counter, [&](ShardTable &table) { is_short = is_any_short(table, cart); });
    if (is_short && std::ranges::none_of(ledger.peek(keys), &Verdict::was_known))
        return TakeAnswer::refused;

    const std::span<int64> marks = allocate<int64>(cart.size());
    std::ranges::transform(cart, marks.begin(), &Line::amount);
    const std::span<const Verdict> verdicts = ledger.claim(keys, marks);
    if (std::ranges::any_of(verdicts, &Verdict::was_known)) {
        ledger.count_outcomes(0, cart.size());
        return answer_again(counter, ledger, cart, keys, verdicts);
    }

    bool is_taken = false;
    with_shards(counter, [&](ShardTable &table) { is_taken = withdraw(table, cart); });
    if (!is_taken) {
        // These keys are ours, so this waits for no transaction.
        ledger.forget(keys);
        return TakeAnswer::refused;
    }
    note_takes(ledger, keys);
    ledger.count_outcomes(cart.size(), 0);
    return TakeAnswer::taken;
}

} // namespace

std::span<bool> increment(const Counter &counter, const Argument &products,
                          const Argument &request_ids, const std::optional<Argument> &amounts) {
    Ledger ledger = open_ledger(counter);
    products.require_same_size(request_ids);
    const std::span<Line> lines = read_lines(counter, products, amounts, RequestKind::increment);
    const std::span<const Verdict> verdicts =
        ledger.claim(keys_of(counter, lines, request_ids, RequestKind::increment));

    const std::span<bool> answers = allocate<bool>(lines.size());
    size_t accepted = 0;
    for (size_t i = 0; i < lines.size(); i++) {
        answers[i] = is_accepted(verdicts, i);
        if (answers[i])
            lines[accepted++] = lines[i];
    }
    if (accepted > 0)
        with_shards(counter, [&](ShardTable &table) {
            hold_off_drops(counter);
            deposit(table, merge_lines(counter, lines.first(accepted)));
        });
    ledger.count_outcomes(accepted, lines.size() - accepted);
    ledger.close();
    return answers;
}

TakeAnswer take(const Counter &counter, const Argument &products, const Argument &request_id,
                const std::optional<Argument> &amounts) {
    Ledger ledger = open_ledger(counter);
    counter.require_bounded();
    const std::span<const Line> cart =
        merge_lines(counter, read_lines(counter, products, amounts, RequestKind::take));
    const TakeAnswer answer =
        take_cart(counter, ledger, cart, keys_of(counter, cart, request_id, RequestKind::take));
    ledger.close();
    return answer;
}

int64 release(const Counter &counter, const Argument &product, const Argument &request_id) {
    Ledger ledger = open_ledger(counter);
    counter.require_bounded();
    Line line{counter.read_products(product)[0], 0};
    const Keys keys = keys_of(counter, {&line, 1}, request_id, RequestKind::take);

    // Repeating a release need not write, nor prolong the memory of it.
    if (const Verdict seen = ledger.peek(keys)[0]; !seen.was_known || seen.mark != mark_of_released)
        line.amount = ledger.put(keys, {&mark_of_released, 1})[0].mark;
    if (line.amount > 0)
        with_shards(counter, [&](ShardTable &table) {
            hold_off_drops(counter);
            if (was_dropped_since(table, ledger, keys))
                line.amount = 0;
            else
                deposit(table, {&line, 1});
        });
    ledger.close();
    return line.amount;
}

} // namespace advisory_ingest
