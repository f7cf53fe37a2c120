#include "stream/events.h"

#include "stream/digest.h"
#include "stream/target_rights.h"

namespace advisory_ingest {

namespace {

class EventReader {
public:
    EventReader(const Stream &stream, const Inputs &inputs) : stream_(stream), inputs_(inputs) {
        const size_t count = inputs.size();
        const bool has_payload_column =
            inputs.makes_rows() && stream.require_target().payload() != nullptr;
        if (stream.target != nullptr)
            rights_.emplace(*stream.target, inputs.makes_rows());
        const bool has_digests =
            stream.compares_payloads &&
            (inputs.keys == nullptr || inputs.fingerprints != nullptr || has_payload_column);
        events_ = {allocate<uint32>(count),
                   Keys::make(count, stream.key_reader->width()),
                   allocate<int64>(has_digests ? count : 0),
                   {{}, allocate<Rows::Extent>(inputs.makes_rows() ? count : 0)}};
        if (inputs.makes_rows())
            events_.rows.cells.reserve(mul_size(count, events_.keys.width + 1));
    }

    void read_rest() {
        with_error_context([&] { errcontext("reading %s", reading_->position(input_).describe()); },
                           [&] {
                               for (; input_ < inputs_.size(); input_++) {
                                   reading_ =
                                       inputs_.keys != nullptr ? inputs_.keys : inputs_.payloads;
                                   CHECK_FOR_INTERRUPTS();
                                   read_one();
                                   events_.inputs[count_++] = input_;
                               }
                           });
    }

    // After an error; returns the input that caused it.
    size_t skip_input() { return input_++; }

    Events finish() {
        events_.keep_first(count_);
        return events_;
    }

private:
    void read_one() {
        const size_t first_cell = events_.rows.cells.size();
        const std::span<Datum> key = events_.keys[count_];
        if (inputs_.keys == nullptr)
            read_object(key);
        else
            stream_.key_reader->read(*inputs_.keys, input_, key);
        if (rights_)
            rights_->require(key);

        if (!inputs_.makes_rows()) {
            if (!events_.digests.empty())
                events_.digests[count_] = digest_of_text(inputs_.fingerprints->values[input_]);
            return;
        }
        if (inputs_.keys != nullptr)
            read_payload(key);
        events_.rows.extents[count_] = {first_cell, events_.rows.cells.size()};
    }

    void read_payload(Key key) {
        reading_ = inputs_.payloads;
        uint16 column = 0;
        for (const Datum part : key)
            events_.rows.cells.push_back({part, column++, false});

        NullableDatum payload = (*reading_)[input_];
        if (const TargetColumn *payload_column = stream_.target->payload()) {
            if (!payload.isnull)
                payload.value = payload_column->conversion->from(reading_->type, payload.value);
            events_.rows.cells.push_back({payload.value, column, payload.isnull});
            note_digest(payload);
        } else if (!payload.isnull) {
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream \"%s\" has no payload column", stream_.subject.name),
                    errhint("Use ingest_rows() to fill the target's columns from JSON fields."));
        }
    }

    void read_object(std::span<Datum> key) {
        const Position position = reading_->position(input_);
        if (reading_->nulls[input_])
            position.raise_null();
        Jsonb *object =
            DatumGetJsonbP(stream_.to_jsonb->from(reading_->type, reading_->values[input_]));
        const NullableDatum payload =
            stream_.row_reader->read(object, position, key, events_.rows.cells);
        stream_.key_reader->check_size(key, position);
        if (stream_.target->payload() != nullptr)
            note_digest(payload);
        else if (!events_.digests.empty())
            events_.digests[count_] = digest_of_jsonb(JsonbPGetDatum(object));
    }

    void note_digest(NullableDatum payload) {
        if (!events_.digests.empty())
            events_.digests[count_] = stream_.digest_of_payload(payload);
    }

    const Stream &stream_;
    const Inputs &inputs_;
    std::optional<TargetRights> rights_;
    Events events_{};
    size_t count_ = 0;
    size_t input_ = 0;
    const Argument *reading_ = nullptr;
};

} // namespace

void Events::keep_first(size_t count) {
    inputs = inputs.first(count);
    keys.values = keys.values.first(count * keys.width);
    digests = digests.first(std::min(count, digests.size()));
}

size_t Events::remove(std::span<const bool> marked_inputs) {
    size_t removed = 0;
    for (size_t event = 0; event < size(); event++) {
        if (marked_inputs[inputs[event]]) {
            removed++;
        } else if (removed > 0) {
            const size_t place = event - removed;
            inputs[place] = inputs[event];
            std::ranges::copy(keys[event], keys[place].begin());
            rows.extents[place] = rows.extents[event];
            if (!digests.empty())
                digests[place] = digests[event];
        }
    }
    keep_first(size() - removed);
    return removed;
}

Events Events::read(const Stream &stream, const Inputs &inputs, Rejects *rejects) {
    // Not on the stack, where a change just before an error's jump could be lost.
    auto &reader = *create<EventReader>(stream, inputs);
    if (rejects == nullptr) {
        reader.read_rest();
        return reader.finish();
    }
    // What was read before an error is kept, so there is one subtransaction for each bad input.
    const auto read_rest = [&] {
        reader.read_rest();
        return true;
    };
    while (ErrorData *error = in_subtransaction(is_fault_of_input, read_rest)) {
        rejects->add(reader.skip_input(), *error);
        FreeErrorData(error);
    }
    return reader.finish();
}

} // namespace advisory_ingest
