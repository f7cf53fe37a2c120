#include "counter/take_state.h"

namespace advisory_ingest {

namespace {

constexpr int64 mark_of_released = 0;
constexpr int64 mark_of_reduced = -1;
constexpr int64 mark_of_absent = -2;

} // namespace

Keys key_of_kind(Key take, RequestKind kind) {
    const Keys keys{copy_of(take), take.size()};
    keys[0].back() = CharGetDatum(static_cast<char>(kind));
    return keys;
}

TakeState TakeState::read(Ledger &ledger, Key key, const KeyStatus &status) {
    // After a step of the clock they can be forgotten before the take is.
    const auto amount = [&](RequestKind kind, int64 if_forgotten) {
        const KeyStatus stored = ledger.peek(key_of_kind(key, kind))[0];
        return stored.was_known ? stored.mark : if_forgotten;
    };
    if (!status.was_known)
        return {};
    if (status.mark > 0)
        return {Phase::taken, status.mark, status.mark};
    switch (status.mark) {
    case mark_of_released:
        return {Phase::released, 0, 0};
    case mark_of_reduced:
        return {Phase::taken, amount(RequestKind::asked, 0), amount(RequestKind::kept, 0)};
    case mark_of_absent:
        return {.kept = amount(RequestKind::kept, PG_INT64_MAX)};
    default:
        return {.phase = Phase::held, .deadline = -std::max(status.mark, -PG_INT64_MAX)};
    }
}

int64 TakeState::mark() const {
    if (is_hold())
        return -deadline;
    if (phase == Phase::taken)
        return kept == asked ? asked : mark_of_reduced;
    return phase == Phase::released ? mark_of_released : mark_of_absent;
}

void TakeState::store(Ledger &ledger, Key key, int64 written) const {
    const auto put = [&](RequestKind kind, int64 value) {
        ledger.put(key_of_kind(key, kind), {&value, 1});
    };
    if (mark() != written)
        put(RequestKind::take, mark());
    if (mark() == mark_of_reduced)
        put(RequestKind::asked, asked);
    if (mark() == mark_of_reduced || mark() == mark_of_absent)
        put(RequestKind::kept, kept);
}

} // namespace advisory_ingest
