#include "server/statement.h"

#include "server/scopes.h"

namespace advisory_ingest {

Statement *Statement::make(const char *sql, std::span<const Oid> parameter_types) {
    auto *statement = create<Statement>();
    statement->sql_ = pstrdup(sql);
    statement->parameter_types_ = copy_of(parameter_types);
    const auto free_plan = [](void *self) {
        if (SPIPlanPtr plan = static_cast<Statement *>(self)->plan_)
            SPI_freeplan(plan);
    };
    on_reset(CurrentMemoryContext, free_plan, statement);
    return statement;
}

Statement *Statement::make_with(const char *sql, const Hooks &hooks) {
    Statement *statement = make(sql, {});
    statement->hooks_ = hooks;
    return statement;
}

SPIPlanPtr Statement::prepare() const {
    if (hooks_.set_up_parser != nullptr)
        return SPI_prepare_params(sql_, hooks_.set_up_parser, hooks_.argument,
                                  CURSOR_OPT_GENERIC_PLAN);
    return SPI_prepare_cursor(sql_, static_cast<int>(parameter_types_.size()),
                              parameter_types_.data(), CURSOR_OPT_GENERIC_PLAN);
}

template <typename Execute>
void Statement::with_plan(Execute execute) {
    // Every SPI call leaves SPI's own context current.
    in_context(CurrentMemoryContext, [&] {
        if (plan_ == nullptr) {
            SPIPlanPtr plan = prepare();
            if (plan == nullptr || SPI_keepplan(plan) != 0)
                elog(ERROR, "could not prepare \"%s\": %s", sql_,
                     SPI_result_code_string(SPI_result));
            plan_ = plan;
        }
        if (hooks_.set_up_planner != nullptr) {
            const int settings_level = NewGUCNestLevel();
            hooks_.set_up_planner();
            ReleaseCachedPlan(SPI_plan_get_cached_plan(plan_), CurrentResourceOwner);
            AtEOXact_GUC(false, settings_level);
        }
        if (const int status = execute(); status < 0)
            elog(ERROR, "could not run \"%s\": %s", sql_, SPI_result_code_string(status));
    });
}

uint64 Statement::run(std::span<const Datum> values, const Options &options) {
    Assert(values.size() == parameter_types_.size());
    const auto null_marks = mapped(options.nulls, [](bool is_null) { return is_null ? 'n' : ' '; });
    with_plan([&] {
        return SPI_execute_snapshot(plan_, const_cast<Datum *>(values.data()), null_marks.data(),
                                    options.snapshot, InvalidSnapshot, options.read_only, true, 0);
    });
    return SPI_processed;
}

void Statement::run_into(DestReceiver &receiver, std::span<const Datum> values,
                         std::span<const bool> nulls) {
    Assert(values.size() == parameter_types_.size());
    SPIExecuteOptions options{};
    options.dest = &receiver;
    options.params = makeParamList(static_cast<int>(values.size()));
    for (size_t i = 0; i < values.size(); i++)
        options.params->params[i] = {values[i], nulls[i], PARAM_FLAG_CONST, parameter_types_[i]};
    with_plan([&] { return SPI_execute_plan_extended(plan_, &options); });
}

uint64 run_on_latest(Oid role, const char *sql, std::initializer_list<int64> parameters,
                     FunctionRef<void()> read) {
    const Vector<Oid> types = mapped(parameters, [](int64) { return Oid{INT8OID}; });
    const Vector<Datum> values =
        mapped(parameters, [](int64 value) { return Int64GetDatum(value); });
    uint64 rows = 0;
    as_role(role, [&] {
        with_spi([&] {
            rows = Statement::make(sql, types)->run(values, {.snapshot = GetLatestSnapshot()});
            if (rows > 0)
                read();
        });
    });
    return rows;
}

std::optional<Datum> result_field(uint64 row, int column) {
    bool is_null = false;
    const Datum value =
        SPI_getbinval(SPI_tuptable->vals[row], SPI_tuptable->tupdesc, column + 1, &is_null);
    return is_null ? std::nullopt : std::optional(value);
}

void execute(const char *format, ...) {
    StringInfoData sql;
    initStringInfo(&sql);
    for (int needed = 1; needed > 0;) {
        enlargeStringInfo(&sql, needed);
        va_list arguments;
        va_start(arguments, format);
        needed = appendStringInfoVA(&sql, format, arguments);
        va_end(arguments);
    }
    with_spi([&] {
        if (const int status = SPI_execute(sql.data, false, 0); status < 0)
            elog(ERROR, "could not run \"%s\": %s", sql.data, SPI_result_code_string(status));
    });
}

const char *qualified_name(Oid relation) {
    const char *name = get_rel_name(relation);
    if (name == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("relation with OID %u does not exist", relation));
    return quote_qualified_identifier(get_namespace_name_or_temp(get_rel_namespace(relation)),
                                      name);
}

} // namespace advisory_ingest
