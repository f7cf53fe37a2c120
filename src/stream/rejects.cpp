#include "stream/rejects.h"

#include "stream/row_text.h"
#include "stream/target_rights.h"

namespace advisory_ingest {

namespace {

constexpr std::array<std::string_view, 4> ways{"event", "claim", "object", "row"};

// Bytes stay in their hex form unless the database's text can hold them as they are.
const char *as_sent(const Argument *argument, size_t input, bool is_json) {
    if (argument == nullptr || argument->nulls[input])
        return nullptr;
    if (is_json && argument->type == BYTEAOID) {
        const std::string_view bytes = bytes_of(argument->values[input]);
        const bool is_ascii =
            std::ranges::none_of(bytes, [](char byte) { return IS_HIGHBIT_SET(byte); });
        if ((is_ascii || GetDatabaseEncoding() == PG_UTF8) &&
            pg_verify_mbstr(PG_UTF8, bytes.data(), static_cast<int>(bytes.size()), true))
            return pnstrdup(bytes.data(), bytes.size());
    }
    return value_as_text(argument->values[input], argument->type);
}

const char *payload_as_sent(const Inputs &inputs, size_t input) {
    return inputs.inlet != nullptr
               ? row_as_text(*inputs.inlet, input)
               : as_sent(inputs.payloads != nullptr ? inputs.payloads : inputs.fingerprints, input,
                         inputs.keys == nullptr);
}

// Nothing if there is none, or it is the key that is at fault.
Key key_of(const Stream &stream, const Inputs &inputs, size_t input) {
    if (inputs.keys == nullptr)
        return {};
    const std::span<Datum> key = allocate<Datum>(stream.key_reader->width());
    const auto read = [&] {
        stream.key_reader->read(*inputs.keys, input, key);
        return false;
    };
    return in_subtransaction(is_fault_of_input, read) == nullptr ? key : Key();
}

// As it was read, since what was sent can mean another key as text, or in another session.
const char *key_as_text(KeyShape shape, Key key) {
    if (shape.width() == 1)
        return value_as_text(key[0], shape.columns[0].type);
    TupleDesc description = CreateTemplateTupleDesc(static_cast<int>(key.size()));
    for (AttrNumber number = 1; number <= description->natts; number++)
        TupleDescInitEntry(description, number, nullptr, shape.columns[number - 1].type, -1, 0);
    HeapTuple row = heap_form_tuple(BlessTupleDesc(description), copy_of(key).data(),
                                    allocate_zeroed<bool>(key.size()).data());
    return value_as_text(HeapTupleGetDatum(row), RECORDOID);
}

// The text of ROW(NULL) would pass for a key of one column.
const char *bad_key_as_text(KeyShape shape, const Argument *keys, size_t input) {
    const char *text = as_sent(keys, input, false);
    return text != nullptr && keys->is_row && shape.width() == 1 && strcmp(text, "()") == 0
               ? nullptr
               : text;
}

SentAs way_of(const Inputs &inputs) {
    if (inputs.keys == nullptr)
        return inputs.inlet != nullptr ? SentAs::row : SentAs::object;
    return inputs.payloads != nullptr ? SentAs::event : SentAs::claim;
}

} // namespace

const char *spell(SentAs way) {
    return ways[static_cast<size_t>(way)].data();
}

std::optional<SentAs> parse_sent_as(std::string_view word) {
    const auto *found = std::ranges::find(ways, word);
    return found != ways.end() ? std::optional(static_cast<SentAs>(found - ways.begin()))
                               : std::nullopt;
}

bool is_fault_of_row(int sqlstate) {
    if (sqlstate == ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED)
        return false;
    const int category = ERRCODE_TO_CATEGORY(sqlstate);
    return category == ERRCODE_DATA_EXCEPTION ||
           category == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION ||
           sqlstate == ERRCODE_PROGRAM_LIMIT_EXCEEDED; // too big for a page or an index
}

bool is_fault_of_input(int sqlstate) {
    constexpr std::array of_the_server{ERRCODE_CONNECTION_EXCEPTION,
                                       ERRCODE_INVALID_TRANSACTION_STATE,
                                       ERRCODE_TRANSACTION_ROLLBACK,
                                       ERRCODE_INSUFFICIENT_RESOURCES,
                                       ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                                       ERRCODE_OPERATOR_INTERVENTION,
                                       ERRCODE_SYSTEM_ERROR};
    constexpr std::array of_the_call{ERRCODE_INSUFFICIENT_PRIVILEGE, ERRCODE_DATATYPE_MISMATCH,
                                     ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED,
                                     ERRCODE_DATA_CORRUPTED, ERRCODE_INDEX_CORRUPTED};
    return !contains(of_the_server, ERRCODE_TO_CATEGORY(sqlstate)) &&
           !contains(of_the_call, sqlstate);
}

Oid Rejects::lock_table(LedgerName stream, Oid owner) {
    Relation table = table_openrv(
        makeRangeVar(pstrdup(storage_schema), pstrdup(stream.of("rejects")), -1), AccessShareLock);
    const Oid id = RelationGetRelid(table);
    // It is written with the owner's rights, which another's triggers must not get.
    if (table->rd_rel->relowner != owner)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("table \"%s\" must belong to the owner of stream \"%s\"",
                       RelationGetRelationName(table), stream.name));
    table_close(table, NoLock);
    return id;
}

Statement *Rejects::prepare_insert(LedgerName stream, Oid owner, Dependencies &dependencies) {
    const Oid id = lock_table(stream, owner);
    dependencies.add(id);
    return Statement::make(
        psprintf("INSERT INTO %s (rejected_at, position, key, payload, sqlstate, error, detail,"
                 " sent_as, unchecked_sender)"
                 " VALUES (pg_catalog.clock_timestamp(), $1, $2, $3, $4, $5, $6, $7, $8)",
                 qualified_name(id)),
        {INT4OID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID});
}

// A message can quote a value that is far longer than it was sent, such as 1e131000.
const ErrorData *Rejects::brief(const ErrorData &error) {
    const auto clipped = [](const char *text) {
        constexpr int max_bytes = 2000;
        return pnstrdup(text, pg_mbcliplen(text, static_cast<int>(strlen(text)), max_bytes));
    };
    auto *copy = create<ErrorData>();
    copy->sqlerrcode = error.sqlerrcode;
    copy->message = clipped(error.message);
    copy->detail = error.detail != nullptr ? clipped(error.detail) : nullptr;
    return copy;
}

void Rejects::add(size_t input, const ErrorData &error, bool is_permitted) {
    in_context(context_, [&] { rejects_.push_back({input, brief(error), is_permitted}); });
}

void Rejects::store(const Stream &stream, const Inputs &inputs) {
    std::ranges::sort(rejects_, {}, &Reject::input);
    const auto store_one = [&](const Reject &reject) {
        const bool is_unchecked =
            inputs.makes_rows() && !reject.is_permitted && !may_insert_every_row(*stream.target);
        std::array<const char *, 7> texts{nullptr,
                                          nullptr,
                                          nullptr,
                                          reject.error->message,
                                          reject.error->detail,
                                          spell(way_of(inputs)),
                                          is_unchecked ? GetUserNameFromId(GetUserId(), false)
                                                       : nullptr};
        const Key key = key_of(stream, inputs, reject.input);
        with_exact_values([&] {
            texts[0] = key.empty()
                           ? bad_key_as_text(stream.storage.shape, inputs.keys, reject.input)
                           : key_as_text(stream.storage.shape, key);
            texts[1] = payload_as_sent(inputs, reject.input);
        });
        texts[2] = pstrdup(unpack_sql_state(reject.error->sqlerrcode));
        const size_t position = inputs.position(reject.input).index.value_or(0) + 1;
        std::array<Datum, texts.size() + 1> values{
            Int32GetDatum(static_cast<int32>(std::min<size_t>(position, PG_INT32_MAX)))};
        std::array<bool, values.size()> nulls{};
        for (size_t i = 0; i < texts.size(); i++) {
            nulls[i + 1] = texts[i] == nullptr;
            values[i + 1] = nulls[i + 1] ? 0 : CStringGetTextDatum(texts[i]);
        }
        as_role(stream.storage.pages.owner,
                [&] { with_spi([&] { stream.insert_reject->run(values, {.nulls = nulls}); }); });
    };
    MemoryContext scratch = create_scratch_context();
    for (const Reject &reject : rejects_)
        in_scratch(scratch, [&] { store_one(reject); });
    MemoryContextDelete(scratch);
}

} // namespace advisory_ingest
