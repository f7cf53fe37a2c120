#include "stream/events.h"

#include "stream/digest.h"

namespace advisory_ingest {

namespace {

size_t row_width(const Stream &stream, const Inputs &inputs) {
    if (!inputs.makes_rows())
        return 0;
    const Target &target = stream.require_target();
    return inputs.keys == nullptr ? target.columns().size()
                                  : target.key().size() + (target.payload() != nullptr ? 1 : 0);
}

class EventReader {
public:
    EventReader(const Stream &stream, const Inputs &inputs) : stream_(stream), inputs_(inputs) {
        const size_t count = inputs.size();
        const size_t width = row_width(stream, inputs);
        const bool has_digests = stream.compares_payloads &&
                                 (inputs.keys == nullptr || inputs.fingerprints != nullptr ||
                                  (inputs.makes_rows() && stream.target->payload() != nullptr));
        events_ = {allocate<uint32>(count),
                   Keys::make(count, stream.key_reader->width()),
                   allocate<int64>(has_digests ? count : 0),
                   {allocate<Cell>(mul_size(count, width)), width}};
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
        if (inputs_.keys == nullptr) {
            read_object();
            return;
        }
        stream_.key_reader->read(*inputs_.keys, input_, events_.keys[count_]);
        if (inputs_.makes_rows())
            read_payload();
        else if (!events_.digests.empty())
            events_.digests[count_] = digest_of_text(inputs_.fingerprints->values[input_]);
    }

    void read_payload() {
        reading_ = inputs_.payloads;
        const Key key = events_.keys[count_];
        const std::span<Cell> row = events_.rows[count_];
        std::ranges::transform(key, row.begin(), [](Datum part) {
            return Cell{part, Cell::Kind::value};
        });

        const NullableDatum payload = (*reading_)[input_];
        if (const TargetColumn *column = stream_.target->payload()) {
            row.back() = payload.isnull
                             ? Cell{0, Cell::Kind::null}
                             : Cell{column->conversion->from(reading_->type, payload.value),
                                    Cell::Kind::value};
            note_digest(row.back());
        } else if (!payload.isnull) {
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("stream \"%s\" has no payload column", stream_.subject.name),
                    errhint("Use ingest_rows() to fill the target's columns from JSON fields."));
        }
    }

    void read_object() {
        const Position position = reading_->position(input_);
        if (reading_->nulls[input_])
            position.raise_null();
        Jsonb *object =
            DatumGetJsonbP(stream_.to_jsonb->from(reading_->type, reading_->values[input_]));
        const std::span<Cell> row = events_.rows[count_];
        stream_.row_reader->read(object, position, row);

        const std::span<Datum> key = events_.keys[count_];
        std::ranges::transform(row.first(key.size()), key.begin(), &Cell::value);
        stream_.key_reader->check_size(key, position);
        if (stream_.target->payload() != nullptr)
            note_digest(row[key.size()]);
        else if (!events_.digests.empty())
            events_.digests[count_] = digest_of_jsonb(JsonbPGetDatum(object));
    }

    void note_digest(const Cell &payload) {
        if (!events_.digests.empty())
            events_.digests[count_] =
                stream_.digest_of_payload({payload.value, payload.kind == Cell::Kind::null});
    }

    const Stream &stream_;
    const Inputs &inputs_;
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
            std::ranges::copy(rows[event], rows[place].begin());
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
    while (const ErrorData *error = in_subtransaction(is_fault_of_input, read_rest))
        rejects->add(reader.skip_input(), *error);
    return reader.finish();
}

} // namespace advisory_ingest
