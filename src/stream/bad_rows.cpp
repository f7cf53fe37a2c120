#include "stream/bad_rows.h"

namespace advisory_ingest {

namespace {

using Chosen = std::span<const uint32>;

// Bounds the rows that are prepared in vain for each bad one.
constexpr size_t rows_per_attempt = 512;
// Bounds a search whose work could grow with the square of its rows.
constexpr size_t max_rows_tried_together = 20000;

const ErrorData *attempt(const Batch &batch, Chosen chosen, Progress *progress = nullptr) {
    CHECK_FOR_INTERRUPTS();
    return chosen.empty() ? nullptr : in_subtransaction(is_fault_of_row, [&] {
        batch.accept(chosen, progress);
        return true;
    });
}

// A conflict is not the row's fault if the end of the statement would refuse the other row.
bool is_sure_of_row(const Batch &batch, const Progress &progress, const ErrorData &error) {
    const bool is_conflict = error.sqlerrcode == ERRCODE_UNIQUE_VIOLATION ||
                             error.sqlerrcode == ERRCODE_EXCLUSION_VIOLATION;
    return progress.row &&
           !(is_conflict && batch.stream.target->has_row_trigger(TRIGGER_TYPE_AFTER));
}

// Goes on after each bad row. The error undoes the rows before it, and unless they are put back,
// which doubles the writes, a conflict with one of those is left for the next trial.
void reject_at_each_error(const Batch &batch, size_t begin, bool puts_back) {
    batch.choose(0, begin);
    MemoryContext scratch = create_scratch_context();
    while (begin < batch.events.size())
        in_scratch(scratch, [&] {
            const size_t end = std::min(batch.events.size(), begin + rows_per_attempt);
            const Chosen chosen = batch.choose(std::exchange(begin, end), end);
            auto &progress = *create<Progress>();
            const ErrorData *error = attempt(batch, chosen, &progress);
            if (error == nullptr || !is_sure_of_row(batch, progress, *error))
                return;
            batch.reject(chosen[*progress.row], *error);
            batch.unchoose(chosen.subspan(*progress.row));
            begin = chosen[*progress.row] + 1;
            if (puts_back)
                attempt(batch, chosen.first(*progress.row));
        });
    MemoryContextDelete(scratch);
}

// A row that fails alone, perhaps only because it refers to another row of the batch.
struct Suspect {
    uint32 event;
    const ErrorData *error;
};

// Inserts what it can of the range.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than the logarithm of the batch.
void halve(const Batch &batch, size_t begin, size_t end, Vector<Suspect> &suspects) {
    MemoryContext outer = CurrentMemoryContext;
    MemoryContext scratch = create_scratch_context();
    const bool has_failed = in_context(scratch, [&] {
        const Chosen chosen = batch.choose(begin, end);
        const ErrorData *error = attempt(batch, chosen);
        if (error != nullptr)
            batch.unchoose(chosen);
        if (error != nullptr && end - begin == 1)
            suspects.push_back(
                {chosen[0], in_context(outer, [&] { return Rejects::brief(*error); })});
        return error != nullptr;
    });
    MemoryContextDelete(scratch);
    if (has_failed && end - begin > 1) {
        halve(batch, begin, std::midpoint(begin, end), suspects);
        halve(batch, std::midpoint(begin, end), end, suspects);
    }
}

// Retries each until a pass inserts none. Passes alternate, as references can go either way.
void retry_alone(const Batch &batch, Vector<Suspect> &suspects) {
    for (size_t before = suspects.size() + 1; suspects.size() < before;) {
        before = suspects.size();
        std::ranges::reverse(suspects);
        const std::span<const Suspect> tried = copy_of<Suspect>(suspects);
        suspects.clear();
        for (const Suspect &suspect : tried)
            if (batch.is_key_won(suspect.event))
                suspects.push_back(suspect);
            else
                halve(batch, suspect.event, suspect.event + 1, suspects);
    }
}

bool is_same_error(const ErrorData &left, const ErrorData &right) {
    const auto text = [](const char *part) {
        return std::string_view(part != nullptr ? part : "");
    };
    return text(left.message) == text(right.message) && text(left.detail) == text(right.detail);
}

// Rows that refer to each other go in together. If they fail together too, the error is that of the
// row which is to blame, unless it is the same for all.
void retry_together(const Batch &batch, Vector<Suspect> &suspects) {
    std::ranges::sort(suspects, {}, &Suspect::event);
    for (size_t tried = 0; suspects.size() > 1 && tried < max_rows_tried_together;
         tried += suspects.size()) {
        const std::span<const Suspect> all = copy_of<Suspect>(suspects);
        suspects.clear();
        Vector<uint32> chosen;
        for (const Suspect &suspect : all)
            if (batch.choose(suspect.event, suspect.event + 1).empty())
                suspects.push_back(suspect);
            else
                chosen.push_back(suspect.event);
        const ErrorData *error = attempt(batch, chosen);
        if (error == nullptr)
            return;
        batch.unchoose(chosen);
        suspects.clear();
        const auto is_named = [together = Rejects::brief(*error)](const Suspect &suspect) {
            return is_same_error(*suspect.error, *together);
        };
        const size_t named = std::ranges::count_if(all, is_named);
        for (const Suspect &suspect : all)
            if (named < all.size() && is_named(suspect))
                batch.reject(suspect.event, *suspect.error);
            else
                suspects.push_back(suspect);
        if (suspects.size() == all.size())
            return;
    }
}

void reject_by_halving(const Batch &batch) {
    Vector<Suspect> suspects;
    suspects.reserve(1); // here, where it outlasts the attempts
    halve(batch, 0, batch.events.size(), suspects);
    retry_together(batch, suspects);
    retry_alone(batch, suspects);
    for (const Suspect &suspect : suspects)
        batch.reject(suspect.event, *suspect.error);
}

} // namespace

void accept_what_fits(Batch &batch) {
    auto &chosen = *create<Chosen>();
    auto &progress = *create<Progress>();
    const auto accept_all = [&] {
        chosen = {};
        progress = {};
        batch.claim();
        chosen = batch.choose(0, batch.events.size());
        batch.accept(chosen, batch.events.size() > 1 ? &progress : nullptr);
        return true;
    };
    for (bool is_first = true;
         const ErrorData *error = in_subtransaction(is_fault_of_row, accept_all);
         is_first = false) {
        const bool is_sure = is_sure_of_row(batch, progress, *error);
        const auto trial = [&] {
            batch.claim();
            if (!is_sure)
                reject_by_halving(batch);
            else if (is_first && !batch.stream.target->has_row_trigger(TRIGGER_TYPE_BEFORE))
                reject_at_each_error(batch, chosen[progress.row.value_or(0)], false);
            else // Such a trigger can refuse a row for the lack of an earlier one.
                reject_at_each_error(batch, 0, true);
            // A statement's trigger can refuse a batch and yet take it in parts.
            return std::ranges::none_of(
                batch.events.inputs, [&](uint32 input) { return batch.answers.rejected[input]; });
        };
        const bool is_alone = batch.events.size() == 1 && !chosen.empty();
        if (is_sure || is_alone)
            batch.reject(chosen[progress.row.value_or(0)], *error);
        if (!is_alone)
            in_subtransaction([](int) { return false; }, trial);
        if (batch.events.remove(batch.answers.rejected) == 0)
            return;
    }
}

} // namespace advisory_ingest
