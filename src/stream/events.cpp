#include "stream/events.h"

#include "keys/json_rows.h"
#include "stream/digest.h"
#include "stream/row_text.h"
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
                   {}};
        if (inputs.makes_rows()) {
            events_.rows.cells.reserve(inputs.inlet != nullptr
                                           ? inputs.inlet->rows.cells.size()
                                           : mul_size(count, events_.keys.width + 1));
            events_.rows.extents.reserve(count);
        }
        if (inputs.inlet != nullptr)
            match_inlet_columns();
        else if (inputs.keys == nullptr)
            parsing_ = create_scratch_context();
        if (inputs.inlet != nullptr && has_digests)
            speller_.emplace(*inputs.inlet);
    }

    void read_rest() {
        const auto read_each = [&] {
            for (; input_ < inputs_.size(); input_++) {
                reading_ = nullptr;
                CHECK_FOR_INTERRUPTS();
                read_one();
                events_.inputs[count_++] = input_;
            }
        };
        with_error_context(
            [&] {
                errcontext("reading %s", (reading_ != nullptr ? reading_->position(input_)
                                                              : inputs_.position(input_))
                                             .describe());
            },
            [&] { speller_ ? with_exact_values(read_each) : read_each(); });
    }

    // A policy that fails would do so for every event.
    bool may_set_aside(int sqlstate) {
        return std::exchange(is_in_policy_, false) ? is_fault_of_row(sqlstate)
                                                   : is_fault_of_input(sqlstate);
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
        if (inputs_.keys != nullptr)
            stream_.key_reader->read(*inputs_.keys, input_, key);
        else if (inputs_.inlet != nullptr)
            read_inlet_row(key);
        else
            read_object(key);
        is_in_policy_ = true;
        if (rights_)
            rights_->require(key);
        is_in_policy_ = false;

        if (!inputs_.makes_rows()) {
            if (!events_.digests.empty())
                events_.digests[count_] = digest_of_text(inputs_.fingerprints->values[input_]);
            return;
        }
        if (inputs_.keys != nullptr)
            read_payload(key);
        events_.rows.extents.push_back({first_cell, events_.rows.cells.size()});
    }

    void read_payload(Key key) {
        reading_ = inputs_.payloads;
        uint16 column = 0;
        for (const Datum part : key)
            events_.rows.cells.push_back({part, column++, false});

        NullableDatum payload = (*reading_)[input_];
        if (const SettableColumn *payload_column = stream_.target->payload()) {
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

    // Parsing leaves far more behind than the values, so those are copied out.
    void read_object(std::span<Datum> key) {
        Vector<Cell> &cells = events_.rows.cells;
        const size_t first_cell = cells.size();
        MemoryContextReset(parsing_);
        Jsonb *object = in_context(parsing_, [&] {
            Jsonb *parsed = object_at(*inputs_.payloads, input_);
            stream_.target->row_reader().read(parsed, inputs_.position(input_), cells);
            return parsed;
        });
        const Datum sent = inputs_.payloads->values[input_];
        for (Cell &cell : std::span(cells).subspan(first_cell))
            if (const SettableColumn &column = stream_.target->columns()[cell.column];
                !cell.is_null && cell.value != sent)
                cell.value = datumCopy(cell.value, column.by_value, column.length);
        if (!take_key_and_digest(first_cell, key))
            events_.digests[count_] = digest_of_jsonb(JsonbPGetDatum(object));
    }

    // The target has its columns in the same order, but for the key and the payload.
    void match_inlet_columns() {
        const std::span<const SettableColumn> columns = stream_.target->columns();
        TupleDesc description = RelationGetDescr(inputs_.inlet->inlet);
        inlet_columns_ = allocate_zeroed<const SettableColumn *>(description->natts);
        size_t at = 0;
        for (int sent = -1; (sent = bms_next_member(inputs_.inlet->columns, sent)) >= 0;)
            for (size_t tried = 0; tried < columns.size() && inlet_columns_[sent] == nullptr;
                 tried++) {
                if (strcmp(columns[at].name, NameStr(TupleDescAttr(description, sent)->attname)) ==
                    0)
                    inlet_columns_[sent] = &columns[at];
                at = (at + 1) % columns.size();
            }
    }

    void read_inlet_row(std::span<Datum> key) {
        const size_t first_cell = events_.rows.cells.size();
        for (Cell cell : inputs_.inlet->rows[input_]) {
            const auto *sent = TupleDescAttr(RelationGetDescr(inputs_.inlet->inlet), cell.column);
            const SettableColumn *column = inlet_columns_[cell.column];
            if (column == nullptr)
                ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                        errmsg("stream \"%s\" may not set column \"%s\"", stream_.subject.name,
                               NameStr(sent->attname)));
            cell.column = column - stream_.target->columns().data();
            if (!cell.is_null)
                cell.value = column->conversion->from(sent->atttypid, cell.value);
            events_.rows.cells.push_back(cell);
        }
        if (!take_key_and_digest(first_cell, key))
            events_.digests[count_] = digest_of_jsonb(
                DirectFunctionCall1(jsonb_in, CStringGetDatum(speller_->spell(input_))));
    }

    // From the cells of the present row. False if it needs a digest and has no payload to make one
    // of.
    bool take_key_and_digest(size_t first_cell, std::span<Datum> key) {
        std::array<bool, INDEX_MAX_KEYS> has_part{};
        bool has_digest = events_.digests.empty();
        for (const Cell &cell : std::span(events_.rows.cells).subspan(first_cell))
            if (cell.column < key.size()) {
                key[cell.column] = cell.value;
                has_part[cell.column] = !cell.is_null;
            } else if (cell.column == key.size() && stream_.target->payload() != nullptr) {
                note_digest({cell.value, cell.is_null});
                has_digest = true;
            }
        for (size_t part = 0; part < key.size(); part++)
            if (!has_part[part])
                ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                        errmsg("key field \"%s\" of %s must not be null or absent",
                               stream_.target->key()[part].name,
                               inputs_.position(input_).describe()));
        stream_.key_reader->check_size(key, inputs_.position(input_));
        return has_digest;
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
    const Argument *reading_ = nullptr; // unless it is the one that has the keys
    MemoryContext parsing_ = nullptr;   // of one object
    bool is_in_policy_ = false;
    std::span<const SettableColumn *> inlet_columns_; // null for one that may not be set
    std::optional<RowSpeller> speller_;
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
        return false; // or its memory would stay until the commit
    };
    const auto may_set_aside = [&](int sqlstate) { return reader.may_set_aside(sqlstate); };
    while (ErrorData *error = in_subtransaction(may_set_aside, read_rest)) {
        rejects->add(reader.skip_input(), *error);
        FreeErrorData(error);
    }
    return reader.finish();
}

} // namespace advisory_ingest
