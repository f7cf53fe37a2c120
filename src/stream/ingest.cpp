#include "stream/ingest.h"

#include "stream/pending_keys.h"

namespace advisory_ingest {

namespace {

class Ingestion {
public:
    Ingestion(const Stream &stream, const Inputs &inputs)
        : stream_(stream), inputs_(inputs),
          rejects_(stream.insert_reject != nullptr ? create<Rejects>() : nullptr),
          events_(Events::read(stream, inputs, rejects_)),
          ledger_(stream.open_ledger()), answers_{allocate<bool>(inputs.size()),
                                                  allocate<bool>(inputs.size())},
          is_won_(allocate<bool>(events_.size())) {
        std::ranges::fill(answers_.rejected, true);
        for (const uint32 input : events_.inputs)
            answers_.rejected[input] = false;
    }

    Answers run() {
        if (!inputs_.makes_rows())
            PendingKeys::refuse_claim_of_any(stream_.subject, events_.keys);
        if (rejects_ == nullptr || !inputs_.makes_rows())
            accept_all();
        else
            accept_what_fits();
        check_payloads();
        if (rejects_ != nullptr)
            rejects_->store(*stream_.insert_reject, stream_.storage.owner, inputs_.keys,
                            inputs_.payloads);

        const size_t accepted = std::ranges::count(answers_.accepted, true);
        ledger_.count_outcomes(accepted, events_.size() - accepted);
        ledger_.close();
        return answers_;
    }

private:
    void claim() {
        verdicts_ = ledger_.claim(events_.keys, events_.digests);
        std::ranges::fill(is_won_, false);
        std::ranges::fill(answers_.accepted, false);
    }

    // Lets the first event of each new key in the range win it, unless an earlier one has.
    std::span<const uint32> choose(size_t begin, size_t end) const {
        Vector<uint32> chosen;
        chosen.reserve(end - begin);
        for (uint32 event = begin; event < end; event++)
            if (!verdicts_[event].was_known &&
                !std::exchange(is_won_[verdicts_[event].first], true))
                chosen.push_back(event);
        return chosen;
    }

    void accept(std::span<const uint32> chosen) const {
        std::span<const bool> inserted;
        const KeyShape shape = stream_.storage.shape;
        if (inputs_.makes_rows() && !chosen.empty())
            PendingKeys(stream_.subject, shape, events_.keys, chosen).during([&] {
                inserted = stream_.target->insert(events_.rows, chosen, events_.keys, shape);
            });
        for (size_t i = 0; i < chosen.size(); i++)
            answers_.accepted[events_.inputs[chosen[i]]] = inserted.empty() || inserted[i];
    }

    bool accept_all() {
        claim();
        accept(choose(0, events_.size()));
        return true;
    }

    // Keys are always claimed all at once, since claiming them range by range would leave the order
    // that prevents deadlocks. So the search for bad rows is only a trial, undone if it finds any.
    // The batch then goes in without them, and their keys leave nothing in the ledger.
    void accept_what_fits() {
        const auto trial = [&] {
            claim();
            return accept_or_reject(0, events_.size());
        };
        while (in_subtransaction(is_fault_of_row, [&] { return accept_all(); }) != nullptr) {
            in_subtransaction([](int) { return false; }, trial);
            // A statement's trigger can refuse a batch and yet take it in parts.
            if (events_.remove(answers_.rejected) == 0)
                return;
        }
    }

    // A range that fails is halved until the bad rows stand alone, so a bad row costs two
    // subtransactions for each halving. Tells whether there were none.
    // NOLINTNEXTLINE(misc-no-recursion): no deeper than the logarithm of the batch.
    bool accept_or_reject(size_t begin, size_t end) const {
        CHECK_FOR_INTERRUPTS();
        bool failed = false;
        MemoryContext scratch = create_scratch_context();
        in_context(scratch, [&] {
            const std::span<const uint32> chosen = choose(begin, end);
            const auto attempt = [&] {
                accept(chosen);
                return true;
            };
            const ErrorData *error =
                chosen.empty() ? nullptr : in_subtransaction(is_fault_of_row, attempt);
            if (error == nullptr)
                return;
            failed = true;
            for (const uint32 event : chosen)
                is_won_[verdicts_[event].first] = false;
            if (end - begin == 1) {
                answers_.rejected[events_.inputs[begin]] = true;
                rejects_->add(events_.inputs[begin], *error);
            }
        });
        MemoryContextDelete(scratch);
        if (!failed || end - begin == 1)
            return !failed;

        const bool first_half_fits = accept_or_reject(begin, std::midpoint(begin, end));
        return accept_or_reject(std::midpoint(begin, end), end) && first_half_fits;
    }

    void check_payloads() const {
        for (size_t event = 0; event < events_.digests.size(); event++) {
            const Verdict &verdict = verdicts_[event];
            if (verdict.was_known && !verdict.has_mark)
                continue;
            if (events_.digests[event] !=
                (verdict.was_known ? verdict.mark : events_.digests[verdict.first]))
                ereport(ERROR, errcode(errcode_payload_mismatch),
                        errmsg("stream \"%s\" has seen the key of %s with another payload",
                               stream_.subject.name,
                               inputs_.position(events_.inputs[event]).describe()),
                        errdetail("The key is %s.",
                                  stream_.storage.shape.describe(events_.keys[event])));
        }
    }

    const Stream &stream_;
    const Inputs &inputs_;
    Rejects *rejects_; // null unless bad events are set aside
    Events events_;
    Ledger ledger_;
    Answers answers_;
    std::span<bool> is_won_; // at the first event of each new key
    std::span<const Verdict> verdicts_;
};

} // namespace

Answers ingest(const Stream &stream, const Inputs &inputs) {
    // Not on the stack, where a change just before an error's jump could be lost.
    return create<Ingestion>(stream, inputs)->run();
}

} // namespace advisory_ingest
