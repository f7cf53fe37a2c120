// SQL statements with kept SPI plans.
#pragma once

#include "server/function_ref.h"
#include "server/memory.h"

namespace advisory_ingest {

// Runs body connected to SPI. What body allocates stays in the caller's context, while result
// rows (SPI_tuptable) last only until it returns.
template <typename Body>
void with_spi(Body body) {
    MemoryContext context = CurrentMemoryContext;
    SPI_connect();
    MemoryContextSwitchTo(context);
    body();
    SPI_finish();
}

// Whether the procedure that is connected to SPI was called where it can commit.
inline bool may_commit() {
    return SPI_inside_nonatomic_context() && !IsSubTransaction();
}

// Runs the body of a procedure, connected to SPI. What it allocates outlasts its commits.
template <typename Body>
void as_procedure(FunctionCallInfo fcinfo, Body body) {
    SPI_connect_ext(castNode(CallContext, fcinfo->context)->atomic ? 0 : SPI_OPT_NONATOMIC);
    body();
    SPI_finish();
}

// Runs one step of a procedure's work, and commits it where that is possible.
template <typename Step>
void run_and_commit(Step step) {
    // The portal's snapshot ends with the first commit.
    EnsurePortalSnapshotExists();
    step();
    if (may_commit())
        SPI_commit();
}

// Hands a statement's result to on_row(TupleTableSlot *), row by row while the statement runs.
template <typename OnRow>
struct Receiver : DestReceiver {
    explicit Receiver(OnRow &handler) : DestReceiver(*None_Receiver), on_row(handler) {
        receiveSlot = [](TupleTableSlot *row, DestReceiver *self) {
            static_cast<Receiver *>(self)->on_row(row);
            return true;
        };
    }
    OnRow &on_row;
};

// A statement that is planned at its first run and keeps its plan for as long as the memory context
// in which it was made. Its text must not depend on search_path.
class Statement {
public:
    struct Options {
        std::span<const bool> nulls = {};    // empty if no value is null
        Snapshot snapshot = InvalidSnapshot; // by default, that of a new command
        bool read_only = false;              // by default, in the caller's snapshot
    };

    // For a statement with no parameters.
    struct Hooks {
        ParserSetupHook set_up_parser = nullptr;
        void *argument = nullptr;
        void (*set_up_planner)() = nullptr; // its settings last only while the plan is made
    };

    static Statement *make_with(const char *sql, const Hooks &hooks);
    static Statement *make(const char *sql, std::span<const Oid> parameter_types);
    static Statement *make(const char *sql, std::initializer_list<Oid> parameter_types) {
        return make(sql, std::span(parameter_types));
    }

    // Needs with_spi. Returns the number of rows processed.
    uint64 run(std::span<const Datum> values, const Options &options);
    uint64 run(std::initializer_list<Datum> values) { return run(std::span(values), Options{}); }
    // Likewise, for a result that is not to be kept in SPI_tuptable.
    void run_into(DestReceiver &receiver, std::span<const Datum> values,
                  std::span<const bool> nulls);

private:
    // Runs execute(), which returns a status of SPI's, once there is a plan.
    template <typename Execute>
    void with_plan(Execute execute);
    SPIPlanPtr prepare() const;

    const char *sql_ = nullptr;
    std::span<Oid> parameter_types_;
    Hooks hooks_;
    SPIPlanPtr plan_ = nullptr;
};

// Runs one of our own statements once, as that role, on all that is committed by now, and with only
// the server's schema on the path. Its parameters are bigint. Returns the number of rows, and
// calls read() if there are any.
uint64 run_on_latest(
    Oid role, const char *sql, std::initializer_list<int64> parameters,
    FunctionRef<void()> read = [] {});

// A field of the last statement's result, counting both from 0; nothing if it is null.
std::optional<Datum> result_field(uint64 row, int column);

// Runs one statement, whose text is formatted as by psprintf.
void execute(const char *format, ...) pg_attribute_printf(1, 2);

inline const char *spell(DropBehavior behavior) {
    return behavior == DROP_CASCADE ? "CASCADE" : "RESTRICT";
}

// The items as spell(item) writes them, with commas in between.
template <typename Items, typename Spell>
char *comma_list(const Items &items, Spell spell) {
    StringInfoData list;
    initStringInfo(&list);
    for (const auto &item : items)
        appendStringInfo(&list, "%s%s", list.len > 0 ? ", " : "", spell(item));
    return list.data;
}

// The relation's name with its schema, quoted for use in a statement.
const char *qualified_name(Oid relation);

} // namespace advisory_ingest
