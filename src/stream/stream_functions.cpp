// The SQL functions of streams.
#include "keys/json_rows.h"
#include "ledger/forget_between.h"
#include "ledger/look_up.h"
#include "server/result.h"
#include "stream/ingest.h"
#include "stream/learn.h"
#include "stream/redrive.h"
#include "stream/stream_setup.h"
#include "stream/target_rights.h"

namespace advisory_ingest {

namespace {

const Stream &stream_to_use(FunctionCallInfo fcinfo, int number) {
    return Stream::to_use(required_argument(fcinfo, number, "stream"));
}

const Stream &stream_to_manage(FunctionCallInfo fcinfo, int number) {
    const Stream &stream = Stream::named(required_argument(fcinfo, number, "stream"));
    stream.storage.require_ownership(stream.subject);
    return stream;
}

// The key's type can be a domain, whose checks are the owner's code.
Keys keys_argument(FunctionCallInfo fcinfo, const Stream &stream) {
    const Argument sent = Argument::batch(fcinfo, 0, "keys");
    Keys keys{};
    as_owner(stream.storage.pages.owner, [&] { keys = stream.key_reader->read_all(sent); });
    return keys;
}

LedgerName name_argument(FunctionCallInfo fcinfo) {
    return {"stream", required_string(fcinfo, 0, "name")};
}

Datum single_answer(FunctionCallInfo fcinfo, const Answers &answers) {
    fcinfo->isnull = answers.rejected[0];
    return BoolGetDatum(answers.accepted[0]);
}

Datum batch_answer(const Answers &answers) {
    return boolean_array(answers.accepted, answers.rejected);
}

} // namespace

SQL_FUNCTION(ingest_once) {
    const Stream &stream = stream_to_use(fcinfo, 2);
    const Argument key = Argument::single(fcinfo, 0, "key");
    const Argument payload = Argument::single(fcinfo, 1, "payload");
    return single_answer(fcinfo, ingest(stream, {&key, &payload}));
}

SQL_FUNCTION(ingest_batch) {
    const Stream &stream = stream_to_use(fcinfo, 2);
    const Argument keys = Argument::batch(fcinfo, 0, "keys");
    const Argument payloads = Argument::batch(fcinfo, 1, "payloads");
    keys.require_same_size(payloads);
    return batch_answer(ingest(stream, {&keys, &payloads}));
}

SQL_FUNCTION(ingest_rows) {
    const Stream &stream = stream_to_use(fcinfo, 1);
    const Argument objects =
        split_rows(Argument::single(fcinfo, 0, "rows"),
                   stream.insert_reject != nullptr ? is_fault_of_input : nullptr);
    return batch_answer(ingest(stream, {nullptr, &objects}));
}

SQL_FUNCTION(claim_once) {
    const Stream &stream = stream_to_use(fcinfo, 1);
    const Argument key = Argument::single(fcinfo, 0, "key");
    const Argument fingerprint = Argument::single(fcinfo, 2, "fingerprint");
    return single_answer(
        fcinfo, ingest(stream, {&key, nullptr, fingerprint.nulls[0] ? nullptr : &fingerprint}));
}

SQL_FUNCTION(claim_batch) {
    const Stream &stream = stream_to_use(fcinfo, 1);
    const Argument keys = Argument::batch(fcinfo, 0, "keys");
    return batch_answer(ingest(stream, {&keys, nullptr}));
}

SQL_FUNCTION(stream_seen_at) {
    const Stream &stream = stream_to_use(fcinfo, 1);
    stream.require_learned(false);
    const Keys keys = keys_argument(fcinfo, stream);
    if (stream.target != nullptr) {
        TargetRights rights(*stream.target, false);
        for (size_t i = 0; i < keys.size(); i++) {
            CHECK_FOR_INTERRUPTS();
            rights.require(keys[i]);
        }
    }
    const TimestampTz cutoff = stream.retention.cutoff(GetCurrentTimestamp());
    const LookUp found = LookUp::in_ledger(stream.storage, keys);

    ArrayBuildState *times = initArrayResult(TIMESTAMPTZOID, CurrentMemoryContext, false);
    for (size_t i = 0; i < keys.size(); i++) {
        const std::optional<TimestampTz> time = found.known_since(i, cutoff);
        accumArrayResult(times, TimestampTzGetDatum(time.value_or(0)), !time, TIMESTAMPTZOID,
                         CurrentMemoryContext);
    }
    return makeArrayResult(times, CurrentMemoryContext);
}

SQL_FUNCTION(stream_forget) {
    const Stream &stream = stream_to_manage(fcinfo, 1);
    const Keys keys = keys_argument(fcinfo, stream);
    lock_out_learning(stream);
    Ledger ledger = stream.open_ledger();
    const std::span<const KeyStatus> statuses = ledger.forget(keys);
    ledger.close();

    int64 forgotten = 0;
    for (size_t i = 0; i < statuses.size(); i++)
        forgotten += statuses[i].first == i && statuses[i].was_known ? 1 : 0;
    PG_RETURN_INT64(forgotten);
}

SQL_FUNCTION(stream_forget_between) {
    const TimestampTz since = DatumGetTimestampTz(required_argument(fcinfo, 0, "since"));
    const TimestampTz until = DatumGetTimestampTz(required_argument(fcinfo, 1, "until"));
    if (since > until)
        ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                errmsg("argument \"since\" must not be later than \"until\""));
    const LedgerDefinition definition =
        definition_to_change({"stream", required_string(fcinfo, 2, "stream")});
    return UInt64GetDatum(
        forget_between(definition, stream_to_manage(fcinfo, 2).storage, since, until));
}

SQL_FUNCTION(stream_redrive) {
    PreventCommandIfReadOnly("redrive()");
    Redriven counts;
    as_owner(stream_to_manage(fcinfo, 0).storage.pages.owner,
             [&] { counts = redrive(PG_GETARG_DATUM(0)); });
    return single_row(fcinfo, {Int64GetDatum(counts.accepted), Int64GetDatum(counts.duplicates),
                               Int64GetDatum(counts.rejected)});
}

SQL_FUNCTION(stream_learn_keys) {
    PreventCommandIfReadOnly("learn_keys()");
    as_procedure(fcinfo, [&] { learn_keys(name_argument(fcinfo)); });
    PG_RETURN_VOID();
}

SQL_FUNCTION(stream_create) {
    LedgerDefinition stream{name_argument(fcinfo)};
    if (!should_create(stream, is_true(fcinfo, 9)))
        PG_RETURN_VOID();
    stream.target = PG_ARGISNULL(1) ? InvalidOid : PG_GETARG_OID(1);
    stream.set("key", fcinfo->args[2], TEXTARRAYOID);
    stream.set("payload", fcinfo->args[3], TEXTOID);
    change_remember(stream, fcinfo->args[5]);
    stream.set("on_mismatch", fcinfo->args[6], TEXTOID);
    stream.set("on_error", fcinfo->args[7], TEXTOID);
    stream.set("columns", fcinfo->args[8], TEXTARRAYOID);
    stream.set("fields", fcinfo->args[10], JSONBOID);
    stream.set("on_unknown", fcinfo->args[11], TEXTOID);
    create_stream(stream, PG_ARGISNULL(4) ? std::nullopt : std::optional(PG_GETARG_OID(4)),
                  DatumGetBool(required_argument(fcinfo, 12, "learn")));
    PG_RETURN_VOID();
}

SQL_FUNCTION(stream_alter) {
    LedgerDefinition stream = definition_to_change(name_argument(fcinfo));
    change_remember(stream, fcinfo->args[1]);
    for (const auto &[number, setting] :
         {std::pair(2, "on_mismatch"), std::pair(3, "on_error"), std::pair(6, "on_unknown")})
        if (!PG_ARGISNULL(number))
            stream.set(setting, fcinfo->args[number], TEXTOID);
    // Null is a setting of these two, so their defaults are values that neither can have.
    const auto set_unless = [&](int number, const char *setting, Oid type,
                                std::string_view unchanged) {
        if (PG_ARGISNULL(number) || value_as_text(PG_GETARG_DATUM(number), type) != unchanged)
            stream.set(setting, fcinfo->args[number], type);
    };
    set_unless(4, "columns", TEXTARRAYOID, R"({""})");
    set_unless(5, "fields", JSONBOID, R"("unchanged")");
    if (PG_ARGISNULL(7) || PG_GETARG_OID(7) == stream.target)
        store_stream(stream);
    else
        retarget_stream(stream, PG_GETARG_OID(7),
                        DatumGetBool(required_argument(fcinfo, 8, "learn")));
    PG_RETURN_VOID();
}

SQL_FUNCTION(stream_reset) {
    reset_stream(definition_to_change(name_argument(fcinfo)));
    PG_RETURN_VOID();
}

SQL_FUNCTION(stream_drop) {
    if (const LedgerName name = name_argument(fcinfo); should_drop(name, is_true(fcinfo, 1)))
        drop_stream(name);
    PG_RETURN_VOID();
}

SQL_FUNCTION(stream_arbiter) {
    const Target *target = stream_to_manage(fcinfo, 0).target;
    if (target == nullptr || target->arbiter().empty())
        PG_RETURN_NULL();
    Vector<const char *> names;
    for (const AttrNumber column : target->arbiter())
        names.push_back(get_attname(target->table(), column, false));
    return text_array(names);
}

} // namespace advisory_ingest
