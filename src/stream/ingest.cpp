#include "stream/ingest.h"

namespace advisory_ingest {

namespace {

class Ingestion {
public:
    Ingestion(const Stream &stream, const Inputs &inputs)
        : stream_(stream), inputs_(inputs),
          rejects_(stream.insert_reject != nullptr ? create<Rejects>() : nullptr),
          events_(Events::read(stream, inputs, rejects_)),
          ledger_(stream.open_ledger()), answers_{allocate_zeroed<bool>(inputs.size()),
                                                  allocate<bool>(inputs.size())},
          winners_(allocate<uint32>(events_.size())) {
        std::ranges::fill(answers_.rejected, true);
        for (const uint32 input : events_.inputs)
            answers_.rejected[input] = false;
        std::ranges::fill(winners_, no_winner);
    }

    Answers run() {
        verdicts_ = ledger_.claim(events_.keys, events_.digests);
        if (rejects_ == nullptr || !inputs_.makes_rows()) {
            accept(choose(0, events_.size()));
        } else {
            accept_or_reject(0, events_.size());
            amend_claims();
        }
        check_payloads();
        if (rejects_ != nullptr)
            rejects_->store(*stream_.insert_reject, stream_.storage.owner, inputs_.keys,
                            inputs_.payloads);

        const size_t accepted = std::ranges::count(answers_.accepted, true);
        ledger_.count_outcomes(accepted, inputs_.size() - accepted -
                                             std::ranges::count(answers_.rejected, true));
        ledger_.close();
        return answers_;
    }

private:
    static constexpr uint32 no_winner = PG_UINT32_MAX;

    uint32 &winner_of(size_t event) const { return winners_[verdicts_[event].first]; }

    // Lets the first event of each new key in the range win it, unless an earlier one has.
    std::span<const uint32> choose(size_t begin, size_t end) const {
        Vector<uint32> chosen;
        chosen.reserve(end - begin);
        for (uint32 event = begin; event < end; event++)
            if (!verdicts_[event].was_known && winner_of(event) == no_winner)
                chosen.push_back(winner_of(event) = event);
        return chosen;
    }

    void accept(std::span<const uint32> chosen) const {
        std::span<const bool> inserted;
        if (inputs_.makes_rows() && !chosen.empty())
            inserted =
                stream_.target->insert(events_.rows, chosen, events_.keys, stream_.storage.shape);
        for (size_t i = 0; i < chosen.size(); i++)
            answers_.accepted[events_.inputs[chosen[i]]] = inserted.empty() || inserted[i];
    }

    // A range that fails is halved until the bad rows stand alone. A clean batch so takes one
    // subtransaction, and a bad row two for each halving.
    // NOLINTNEXTLINE(misc-no-recursion): no deeper than the logarithm of the batch.
    void accept_or_reject(size_t begin, size_t end) const {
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
                winner_of(event) = no_winner;
            if (end - begin == 1) {
                answers_.rejected[events_.inputs[begin]] = true;
                rejects_->add(events_.inputs[begin], *error);
            }
        });
        MemoryContextDelete(scratch);

        if (failed && end - begin > 1) {
            accept_or_reject(begin, std::midpoint(begin, end));
            accept_or_reject(std::midpoint(begin, end), end);
        }
    }

    // All keys were claimed at once, since claiming them range by range would leave the order that
    // prevents deadlocks. So those whose events were all rejected are given back now, and those
    // that went to a later event get its digest.
    void amend_claims() {
        Vector<Datum> lost;
        Vector<Datum> passed_on;
        Vector<int64> digests;
        for (uint32 event = 0; event < events_.size(); event++) {
            const uint32 winner = winners_[event];
            if (!is_accepted(verdicts_, event) || winner == event ||
                (winner != no_winner && events_.digests.empty()))
                continue;
            for (const Datum part : events_.keys[event])
                (winner == no_winner ? lost : passed_on).push_back(part);
            if (winner != no_winner)
                digests.push_back(events_.digests[winner]);
        }
        if (!lost.empty())
            ledger_.forget({lost, events_.keys.width});
        if (!passed_on.empty())
            ledger_.restate({passed_on, events_.keys.width}, digests);
    }

    void check_payloads() const {
        for (size_t event = 0; event < events_.digests.size(); event++) {
            const Verdict &verdict = verdicts_[event];
            const uint32 input = events_.inputs[event];
            if (answers_.rejected[input] || (verdict.was_known && !verdict.has_mark))
                continue;
            if (events_.digests[event] !=
                (verdict.was_known ? verdict.mark : events_.digests[winner_of(event)]))
                ereport(ERROR, errcode(errcode_payload_mismatch),
                        errmsg("stream \"%s\" has seen the key of %s with another payload",
                               stream_.subject.name, inputs_.position(input).describe()),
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
    std::span<uint32> winners_; // at the first event of each new key: the event that stands for it
    std::span<const Verdict> verdicts_;
};

} // namespace

Answers ingest(const Stream &stream, const Inputs &inputs) {
    return Ingestion(stream, inputs).run();
}

} // namespace advisory_ingest
