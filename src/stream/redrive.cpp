#include "stream/redrive.h"

#include "keys/json_rows.h"
#include "server/catalog.h"
#include "stream/ingest.h"
#include "stream/row_text.h"

namespace advisory_ingest {

namespace {

constexpr size_t max_rows_per_call = 1000;
constexpr size_t max_bytes_per_call = size_t{4} << 20;

// Why a reject is not sent, by the word that the query has for it.
struct Hindrance {
    std::string_view word;
    const char *reason;
    const char *cure;
};
constexpr std::array<Hindrance, 4> hindrances{
    {{"claim", "they are claims, whose work only their senders can do", "delete them"},
     {"unchecked", "their senders may have lacked the right to insert them",
      "check them and set their column unchecked_sender to NULL"},
     {"mismatch", "their keys were stored with another payload, and may have expired",
      "delete them, or change their column sqlstate if they are to go in"},
     {"", "it is not known how they came", "check them and set their column sent_as"}}};

// $1 is the target, and $2 whether keys expire. Version 0.1.0 recorded neither how a reject was
// sent nor by whom. It kept no fingerprints, and had no inlets.
constexpr const char *select_rejects = R"(
    SELECT ctid, CASE
               WHEN $1 = 0 OR sent_as = 'claim' THEN 'claim'
               WHEN unchecked_sender IS NOT NULL THEN 'unchecked'
               WHEN $2 AND sqlstate = 'ID001' THEN 'mismatch'
               WHEN sent_as IS NOT NULL THEN sent_as::text
               WHEN EXISTS (SELECT FROM pg_class WHERE oid = $1 AND relrowsecurity)
                 OR EXISTS (SELECT FROM pg_attribute, aclexplode(attacl)
                            WHERE attrelid = $1 AND privilege_type = 'INSERT'
                              AND NOT has_table_privilege(grantee, attrelid, 'INSERT')) THEN ''
               WHEN key IS NULL AND error NOT LIKE 'argument "key%%' THEN 'object'
               WHEN payload IS NOT NULL THEN 'event'
               ELSE '' END,
           key::text, payload::text
    FROM ONLY %s ORDER BY rejected_at, position FOR UPDATE)";
constexpr const char *update_reject = R"(
    UPDATE ONLY %s SET sqlstate = $2, error = $3, detail = $4, sent_as = $5
    WHERE ctid = $1 AND (sqlstate, error, detail, sent_as) IS DISTINCT FROM ($2, $3, $4, $5))";

struct StoredReject {
    Datum address;
    NullableDatum key;
    NullableDatum payload;
    const ErrorData *error; // from this attempt
};

// Bytes that were no text are stored in hex, with which no JSON begins.
Datum object_text(Datum payload) {
    if (!bytes_of(payload).starts_with("\\x"))
        return payload;
    const std::string_view bytes =
        bytes_of(DirectFunctionCall1(byteain, CStringGetDatum(TextDatumGetCString(payload))));
    const std::string_view json = without_byte_order_mark(bytes, PG_UTF8);
    pg_verify_mbstr(PG_UTF8, json.data(), static_cast<int>(json.size()), false);
    return CStringGetTextDatum(pg_any_to_server(pnstrdup(json.data(), json.size()),
                                                static_cast<int>(json.size()), PG_UTF8));
}

// Rejects that came in the same way, as one call.
struct Call {
    const Stream &stream;
    SentAs way;
    std::span<StoredReject> rejects;
    Vector<StoredReject *> sent = {};

    // Returns how many were accepted, and gives those that fail their error.
    int64 run() {
        if (way == SentAs::row)
            return send_rows();
        choose([&](StoredReject &reject) {
            if (way == SentAs::object && !reject.payload.isnull)
                reject.payload.value = object_text(reject.payload.value);
        });
        const Argument keys = argument("key", &StoredReject::key);
        const Argument payloads = argument("payload", &StoredReject::payload);
        return send({way == SentAs::event ? &keys : nullptr, &payloads});
    }

    int64 send_rows() {
        Relation target = table_open(stream.require_target().table(), NoLock);
        auto &reader = *create<RowTextReader>(target, stream.target->columns());
        choose([&](StoredReject &reject) {
            reader.read(object_at({"payload",
                                   TEXTOID,
                                   {&reject.payload.value, 1},
                                   {&reject.payload.isnull, 1},
                                   false},
                                  0));
        });
        const int64 accepted = send({.inlet = &reader.rows()});
        table_close(target, NoLock);
        return accepted;
    }

    // Those for which prepare(reject) raises no error are to be sent.
    template <typename Prepare>
    void choose(Prepare prepare) {
        for (StoredReject &reject : rejects) {
            CHECK_FOR_INTERRUPTS();
            if (ErrorData *error = in_subtransaction(is_fault_of_input, [&] {
                    prepare(reject);
                    return false; // or its memory would stay until the commit
                })) {
                reject.error = Rejects::brief(*error);
                FreeErrorData(error);
            } else {
                sent.push_back(&reject);
            }
        }
    }

    // Errors name no position, as that in this call would mean nothing to the reader.
    Argument argument(const char *name, NullableDatum StoredReject::*field) const {
        const Argument result{name, TEXTOID, allocate<Datum>(sent.size()),
                              allocate<bool>(sent.size()), false};
        for (size_t i = 0; i < sent.size(); i++) {
            result.values[i] = (sent[i]->*field).value;
            result.nulls[i] = (sent[i]->*field).isnull;
        }
        return result;
    }

    int64 send(Inputs inputs) const {
        inputs.rejects = create<Rejects>();
        const Answers answers = ingest(stream, inputs);
        for (const Rejects::Reject &reject : inputs.rejects->all())
            sent[reject.input]->error = reject.error;
        return std::ranges::count(answers.accepted, true);
    }
};

// The statements on the table run as its owner, like those that fill it.
class Redrive {
public:
    Redrive(Datum stream, Oid table)
        : stream_(stream), table_(qualified_name(table)), owner_(owner_of(table)),
          update_(Statement::make(psprintf(update_reject, table_),
                                  {TIDOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID})),
          delete_(Statement::make(psprintf("DELETE FROM ONLY %s WHERE ctid = ANY ($1)", table_),
                                  {TIDARRAYOID})) {}

    // Needs with_spi.
    Redriven run() {
        Portal cursor = nullptr;
        as_owner_of_table([&] {
            const Stream &stream = Stream::named(stream_);
            std::array<Oid, 2> types{OIDOID, BOOLOID};
            std::array values{
                ObjectIdGetDatum(stream.target != nullptr ? stream.target->table() : InvalidOid),
                BoolGetDatum(!stream.retention.is_forever())};
            cursor = SPI_cursor_open_with_args(nullptr, psprintf(select_rejects, table_), 2,
                                               types.data(), values.data(), nullptr, false,
                                               CURSOR_OPT_NO_SCROLL);
        });
        for (uint64 count = max_rows_per_call; count == max_rows_per_call;) {
            as_owner_of_table([&] { SPI_cursor_fetch(cursor, true, max_rows_per_call); });
            count = SPI_processed;
            SPITupleTable *rows = SPI_tuptable;
            for (HeapTuple row : std::span(rows->vals, count))
                add(row, rows->tupdesc);
            SPI_freetuptable(rows);
        }
        flush();
        SPI_cursor_close(cursor);
        for (size_t i = 0; i < hindrances.size(); i++)
            if (hindered_[i] > 0)
                ereport(WARNING, errcode(ERRCODE_WARNING),
                        errmsg(INT64_FORMAT " of the rejects were not sent, since %s", hindered_[i],
                               hindrances[i].reason),
                        errhint("In table %s, %s.", table_, hindrances[i].cure));
        return counts_;
    }

private:
    template <typename Body>
    void as_owner_of_table(Body body) const {
        in_context(CurrentMemoryContext, [&] { as_role(owner_, body); });
    }

    void add(HeapTuple row, TupleDesc description) {
        std::array<Datum, 4> values;
        std::array<bool, 4> nulls;
        heap_deform_tuple(row, description, values.data(), nulls.data());
        const auto copy = [&](int field) -> NullableDatum {
            return {nulls[field] ? 0 : PointerGetDatum(PG_DETOAST_DATUM_COPY(values[field])),
                    nulls[field]};
        };
        const std::string_view word = bytes_of(values[1]);
        const std::optional<SentAs> way = parse_sent_as(word);
        if (!way || way == SentAs::claim) {
            const auto *hindrance =
                std::ranges::find(hindrances.begin(), hindrances.end() - 1, word, &Hindrance::word);
            hindered_[hindrance - hindrances.begin()]++;
            counts_.rejected++;
            return;
        }
        if (way != way_ || pending_.size() == max_rows_per_call ||
            MemoryContextMemAllocated(memory_, false) > max_bytes_per_call)
            flush();
        way_ = *way;
        in_context(memory_, [&] {
            pending_.push_back(
                {datumCopy(values[0], false, sizeof(ItemPointerData)), copy(2), copy(3), nullptr});
        });
    }

    void flush() {
        if (pending_.empty())
            return;
        in_scratch(memory_, [&] {
            const int64 accepted = create<Call>(Stream::named(stream_), way_, pending_)->run();
            const int64 passed = std::ranges::count(pending_, nullptr, &StoredReject::error);
            counts_.accepted += accepted;
            counts_.duplicates += passed - accepted;
            counts_.rejected += std::ssize(pending_) - passed;
            as_owner_of_table([&] { with_spi([&] { store_outcomes(); }); });
        });
        pending_ = {};
    }

    void store_outcomes() const {
        Vector<Datum> passed;
        for (const StoredReject &reject : pending_) {
            if (reject.error == nullptr) {
                passed.push_back(reject.address);
                continue;
            }
            const ErrorData &error = *reject.error;
            const std::array values{
                reject.address, CStringGetTextDatum(unpack_sql_state(error.sqlerrcode)),
                CStringGetTextDatum(error.message),
                CStringGetTextDatum(error.detail != nullptr ? error.detail : ""),
                CStringGetTextDatum(spell(way_))};
            const std::array nulls{false, false, false, error.detail == nullptr, false};
            update_->run(values, {.nulls = nulls});
        }
        if (!passed.empty())
            delete_->run({PointerGetDatum(
                construct_array(passed.data(), static_cast<int>(passed.size()), TIDOID,
                                sizeof(ItemPointerData), false, TYPALIGN_SHORT))});
    }

    Datum stream_;
    const char *table_;
    Oid owner_;
    Statement *update_;
    Statement *delete_;
    MemoryContext memory_ = create_scratch_context(); // of the pending rejects
    Vector<StoredReject> pending_;
    SentAs way_ = SentAs::event;
    Redriven counts_;
    std::array<int64, hindrances.size()> hindered_{};
};

} // namespace

Redriven redrive(Datum name) {
    const Stream &stream = Stream::named(name);
    const LedgerName ledger{stream.subject.noun, stream.subject.name};
    Redriven counts;
    if (OidIsValid(ledger.find("rejects")))
        with_spi([&] {
            counts = Redrive(name, Rejects::lock_table(ledger, stream.storage.pages.owner)).run();
        });
    return counts;
}

} // namespace advisory_ingest
