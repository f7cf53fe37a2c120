#include "stream/rejects.h"

#include "keys/keys.h"

namespace advisory_ingest {

bool is_fault_of_row(int sqlstate) {
    if (sqlstate == ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED)
        return false;
    const int category = ERRCODE_TO_CATEGORY(sqlstate);
    return category == ERRCODE_DATA_EXCEPTION ||
           category == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION ||
           sqlstate == ERRCODE_PROGRAM_LIMIT_EXCEEDED; // too big for a page or an index
}

bool is_fault_of_input(int sqlstate) {
    return is_fault_of_row(sqlstate) || sqlstate == ERRCODE_UNDEFINED_COLUMN ||
           sqlstate == ERRCODE_STATEMENT_TOO_COMPLEX; // JSON that is nested too deeply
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

void Rejects::add(size_t input, const ErrorData &error) {
    // A message can quote a value that is far longer than it was sent, such as 1e131000.
    const auto clipped = [](const char *text) {
        constexpr int max_bytes = 2000;
        return pnstrdup(text, pg_mbcliplen(text, static_cast<int>(strlen(text)), max_bytes));
    };
    in_context(context_, [&] {
        rejects_.push_back({input, error.sqlerrcode, clipped(error.message),
                            error.detail != nullptr ? clipped(error.detail) : nullptr});
    });
}

void Rejects::store(Statement &insert, Oid owner, const Argument *keys, const Argument *payloads) {
    std::ranges::sort(rejects_, {}, &Reject::input);
    const auto store_one = [&](const Reject &reject) {
        const auto as_sent = [&](const Argument *argument) -> const char * {
            return argument == nullptr || argument->nulls[reject.input]
                       ? nullptr
                       : value_as_text(argument->values[reject.input], argument->type);
        };
        const std::array<const char *, 5> texts{as_sent(keys), as_sent(payloads),
                                                unpack_sql_state(reject.sqlstate), reject.message,
                                                reject.detail};
        std::array<Datum, texts.size() + 1> values{
            Int32GetDatum(static_cast<int32>(reject.input + 1))};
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
