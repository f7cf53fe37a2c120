#include "stream/ingest.h"

#include "stream/bad_rows.h"
#include "stream/pending_keys.h"

namespace advisory_ingest {

namespace {

// Such an event is a duplicate, and so has changed nothing. Returns how many were set aside.
size_t check_payloads(const Batch &batch) {
    const Events &events = batch.events;
    size_t mismatches = 0;
    for (size_t event = 0; event < events.digests.size(); event++) {
        const KeyStatus &status = batch.statuses[event];
        if ((status.was_known && !status.has_mark) ||
            events.digests[event] ==
                (status.was_known ? status.mark : events.digests[status.first]))
            continue;
        ErrorData error{};
        error.sqlerrcode = errcode_payload_mismatch;
        error.message = psprintf("stream \"%s\" has seen the key of %s with another payload",
                                 batch.stream.subject.name,
                                 batch.inputs.position(events.inputs[event]).describe());
        error.detail =
            psprintf("The key is %s.", batch.stream.storage.shape.describe(events.keys[event]));
        if (batch.rejects == nullptr)
            ereport(ERROR, errcode(error.sqlerrcode), errmsg("%s", error.message),
                    errdetail("%s", error.detail));
        batch.reject(event, error);
        mismatches++;
    }
    return mismatches;
}

// The keys that the target's index has refused are those of older rows. Learning will pass them
// over as known, and a replay of this moment must not forget them.
void learn_refused_keys(Batch &batch) {
    const Keys refused = batch.events.keys.those([&](size_t event) {
        return is_accepted(batch.statuses, event) &&
               !batch.answers.accepted[batch.events.inputs[event]];
    });
    if (refused.size() > 0)
        batch.ledger.put_learned(refused);
}

} // namespace

Answers ingest(const Stream &stream, const Inputs &inputs) {
    stream.require_learned(inputs.makes_rows());
    Batch &batch = *create<Batch>(stream, inputs);
    if (!inputs.makes_rows())
        PendingKeys::refuse_claim_of_any(stream.subject, batch.events.keys);
    if (batch.rejects != nullptr && inputs.makes_rows()) {
        accept_what_fits(batch);
    } else {
        batch.claim();
        batch.accept(batch.choose(0, batch.events.size()));
    }
    if (stream.is_learning)
        learn_refused_keys(batch);
    const size_t mismatches = check_payloads(batch);
    if (batch.rejects != inputs.rejects)
        batch.rejects->store(stream, inputs);

    const size_t accepted = std::ranges::count(batch.answers.accepted, true);
    batch.ledger.count_outcomes(accepted, batch.events.size() - accepted - mismatches);
    batch.ledger.close();
    return batch.answers;
}

} // namespace advisory_ingest
