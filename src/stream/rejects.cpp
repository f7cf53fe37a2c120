#include "stream/rejects.h"

#include "keys/keys.h"

namespace advisory_ingest {

namespace {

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
               ? RowSpeller(*inputs.inlet).spell(input)
               : as_sent(inputs.payloads != nullptr ? inputs.payloads : inputs.fingerprints, input,
                         inputs.keys == nullptr);
}

} // namespace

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

Statement *Rejects::prepare_insert(LedgerName stream, Oid owner, Dependencies &dependencies) {
    Relation table = table_openrv(
        makeRangeVar(pstrdup(storage_schema), pstrdup(stream.of("rejects")), -1), AccessShareLock);
    const Oid id = RelationGetRelid(table);
    dependencies.add(id);
    // It is written with the owner's rights, which another's triggers must not get.
    if (table->rd_rel->relowner != owner)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("table \"%s\" must belong to the owner of stream \"%s\"",
                       RelationGetRelationName(table), stream.name));
    table_close(table, NoLock);
    return Statement::make(
        psprintf("INSERT INTO %s (rejected_at, position, key, payload, sqlstate, error, detail)"
                 " VALUES (pg_catalog.clock_timestamp(), $1, $2, $3, $4, $5, $6)",
                 qualified_name(id)),
        {INT4OID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID});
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

void Rejects::add(size_t input, const ErrorData &error) {
    in_context(context_, [&] { rejects_.push_back({input, brief(error)}); });
}

void Rejects::store(Statement &insert, Oid owner, const Inputs &inputs) {
    std::ranges::sort(rejects_, {}, &Reject::input);
    const auto store_one = [&](const Reject &reject) {
        std::array<const char *, 5> texts{nullptr, nullptr, nullptr, reject.error->message,
                                          reject.error->detail};
        with_exact_values([&] {
            texts[0] = as_sent(inputs.keys, reject.input, false);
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
        as_role(owner, [&] { with_spi([&] { insert.run(values, {.nulls = nulls}); }); });
    };
    MemoryContext scratch = create_scratch_context();
    for (const Reject &reject : rejects_)
        in_scratch(scratch, [&] { store_one(reject); });
    MemoryContextDelete(scratch);
}

} // namespace advisory_ingest
