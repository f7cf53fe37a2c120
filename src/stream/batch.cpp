#include "stream/batch.h"

#include "stream/target_rights.h"

namespace advisory_ingest {

Batch::Batch(const Stream &of_stream, const Inputs &sent)
    : stream(of_stream), inputs(sent),
      rejects(inputs.rejects == nullptr && stream.insert_reject != nullptr ? create<Rejects>()
                                                                           : inputs.rejects),
      events(Events::read(stream, inputs, rejects)),
      ledger(stream.open_ledger()), answers{allocate<bool>(inputs.size()),
                                            allocate<bool>(inputs.size())},
      is_won_(allocate<bool>(events.size())) {
    std::ranges::fill(answers.rejected, true);
    for (const uint32 input : events.inputs)
        answers.rejected[input] = false;
}

void Batch::claim() {
    statuses = ledger.claim(events.keys, events.digests);
    std::ranges::fill(is_won_, false);
    std::ranges::fill(answers.accepted, false);
}

std::span<const uint32> Batch::choose(size_t begin, size_t end) const {
    Vector<uint32> chosen;
    chosen.reserve(end - begin);
    for (uint32 event = begin; event < end; event++)
        if (!statuses[event].was_known && !answers.rejected[events.inputs[event]] &&
            !std::exchange(is_won_[statuses[event].first], true))
            chosen.push_back(event);
    return chosen;
}

void Batch::unchoose(std::span<const uint32> chosen) const {
    for (const uint32 event : chosen)
        is_won_[statuses[event].first] = false;
}

void Batch::accept(std::span<const uint32> chosen, Progress *progress) const {
    std::span<const bool> inserted;
    PendingKeys pending(stream.subject, stream.storage.shape, events.keys, chosen);
    if (inputs.makes_rows() && !chosen.empty())
        pending.during([&] { inserted = stream.target->insert(events.rows, pending, progress); });
    for (size_t i = 0; i < chosen.size(); i++)
        answers.accepted[events.inputs[chosen[i]]] = inserted.empty() || inserted[i];
}

void Batch::reject(uint32 event, const ErrorData &error) const {
    answers.rejected[events.inputs[event]] = true;
    rejects->add(events.inputs[event], error,
                 inputs.makes_rows() && may_insert_row(*stream.target, events.rows[event]));
}

} // namespace advisory_ingest
