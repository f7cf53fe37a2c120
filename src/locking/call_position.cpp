// Refusing a call whose effect could be parted from the use of its answer.
//
// A claim, a take or a release answers "yes" only once. The planner decides which rows reach a
// condition, and the executor evaluates an UPDATE's expressions again after it has waited for a
// row. There a call could spend its key for a row that is then dropped, or answer "no" to itself.
// So these functions have a planner support function, which sees each query that calls them.
#include "server/catalog.h"
#include "server/neighbours.h"

namespace advisory_ingest {

namespace {

// Finds the calls that run each time an expression or a subquery does.
struct CallFinder {
    Oid support_function;
    bool counts_sql_functions; // as the planner may inline one that makes a call
    int depth = 0;             // in subqueries

    bool finds_in(const void *tree) const {
        CallFinder copy = *this;
        return walk(static_cast<Node *>(const_cast<void *>(tree)), &copy);
    }

    bool is_call(Oid function) const {
        if (get_func_support(function) == support_function)
            return true;
        return counts_sql_functions && func_volatile(function) == PROVOLATILE_VOLATILE &&
               catalog_field(PROCOID, function, &FormData_pg_proc::prolang) == Oid{SQLlanguageId};
    }

    // The server runs these once, and keeps the result also over a wait for a row.
    bool is_init_plan(const SubLink &link) const {
        for (int level = 1; level <= depth + 1; level++)
            if (contain_vars_of_level(link.subselect, level))
                return false;
        return link.subLinkType != ANY_SUBLINK && link.subLinkType != ALL_SUBLINK;
    }

    // NOLINTNEXTLINE(misc-no-recursion): the walkers check the stack.
    static bool walk(Node *node, void *self) {
        const auto &finder = *static_cast<const CallFinder *>(self);
        if (node == nullptr)
            return false;
        if (IsA(node, FuncExpr) && finder.is_call(castNode(FuncExpr, node)->funcid))
            return true;
        if (IsA(node, SubLink) && finder.is_init_plan(*castNode(SubLink, node)))
            return finder.finds_in(castNode(SubLink, node)->testexpr);
        if (!IsA(node, Query))
            return compat::walk_expression(node, walk, self);
        CallFinder inner = finder;
        inner.depth++;
        return compat::walk_query(castNode(Query, node), walk, &inner, QTW_IGNORE_CTE_SUBQUERIES);
    }

    // Whether a call is a term of an AND or an OR, or within one.
    // NOLINTNEXTLINE(misc-no-recursion): the walker checks the stack.
    static bool walk_to_terms(Node *node, void *self) {
        if (is_andclause(node) || is_orclause(node))
            return walk(node, self);
        return compat::walk_expression(node, walk_to_terms, self);
    }
    bool finds_among_terms(Node *condition) const {
        CallFinder copy = *this;
        return walk_to_terms(condition, &copy);
    }
};

// The planner may not have computed it yet.
bool limits_nothing(Node *limit, std::optional<int64> neutral) {
    Node *value = eval_const_expressions(nullptr, limit);
    if (value == nullptr || !IsA(value, Const))
        return value == nullptr;
    return castNode(Const, value)->constisnull ||
           DatumGetInt64(castNode(Const, value)->constvalue) == neutral;
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the parser has gone.
bool only_unites(Node *sets) {
    if (sets == nullptr || !IsA(sets, SetOperationStmt))
        return true;
    const auto &operation = *castNode(SetOperationStmt, sets);
    return operation.op == SETOP_UNION && only_unites(operation.larg) &&
           only_unites(operation.rarg);
}

bool is_one_row(const Query *query) {
    return query != nullptr && !query->hasTargetSRFs &&
           std::ranges::all_of(items<RangeTblEntry>(query->rtable),
                               [](auto *source) { return source->rtekind == RTE_RESULT; });
}

constexpr const char *spends_in_vain = "It could spend keys for rows that are then dropped.";
constexpr const char *hint_to_choose_first =
    "Choose the rows in a MATERIALIZED WITH query that has every join, filter and limit. Then make "
    "the call the only condition on its rows, or write CASE WHEN other conditions THEN call END.";
constexpr const char *hint_to_call_first =
    "For one key, make the call in a subquery of its own: WHERE id = 1 AND (SELECT "
    "claim_once('key')). For many, make the calls in a WITH query, and read their answers from it.";

// One level of a query, as the planner has it after pulling up subqueries.
class Level {
public:
    Level(const Query &query, CallFinder calls, Oid function)
        : query_(query), calls_(calls), function_(function) {
        collect(reinterpret_cast<Node *>(query.jointree));
    }

    void check() const {
        check_shards();
        check_conditions();
        check_sources();
        check_output();
    }

private:
    // NOLINTNEXTLINE(misc-no-recursion): no deeper than the query's joins.
    void collect(Node *from) {
        if (IsA(from, RangeTblRef)) {
            const int index = castNode(RangeTblRef, from)->rtindex;
            sources_ += rt_fetch(index, query_.rtable)->rtekind != RTE_RESULT ? 1 : 0;
        } else if (IsA(from, JoinExpr)) {
            collect(castNode(JoinExpr, from)->larg);
            collect(castNode(JoinExpr, from)->rarg);
            add_condition(castNode(JoinExpr, from)->quals);
        } else {
            for (Node *item : items(castNode(FromExpr, from)->fromlist))
                collect(item);
            add_condition(castNode(FromExpr, from)->quals);
        }
    }

    // NOLINTNEXTLINE(misc-no-recursion): no deeper than the query's parentheses.
    void add_condition(Node *condition) {
        if (condition == nullptr)
            return;
        if (!IsA(condition, List) && !is_andclause(condition))
            return conditions_.push_back(condition);
        for (Node *term : items(IsA(condition, List) ? castNode(List, condition)
                                                     : castNode(BoolExpr, condition)->args))
            add_condition(term);
    }

    bool rechecks_rows() const {
        return (query_.commandType != CMD_SELECT && query_.commandType != CMD_INSERT) ||
               query_.rowMarks != NIL;
    }

    // Whether rows can be dropped even after their output has been computed.
    bool drops_output() const {
        return !limits_nothing(query_.limitOffset, 0) || query_.hasDistinctOn ||
               query_.limitOption == LIMIT_OPTION_WITH_TIES || !only_unites(query_.setOperations);
    }
    bool drops_groups() const {
        return drops_output() || !limits_nothing(query_.limitCount, std::nullopt);
    }
    bool drops_rows() const { return drops_groups() || query_.havingQual != nullptr; }

    // A condition that is the same for all rows is tested before they are read. With no rows to
    // read, all conditions are alike, and the planner chooses their order.
    bool may_follow_call(Node *condition) const {
        return contain_vars_of_level(condition, 0) || contain_volatile_functions(condition) ||
               (sources_ == 0 && !IsA(condition, Const));
    }

    // This is only a part of the user's query, whose rest may drop rows.
    void check_shards() const {
        for (const RangeTblEntry *source : items<RangeTblEntry>(query_.rtable))
            if (source->rtekind == RTE_RELATION && is_citus_shard(source->relid))
                raise_call_in_shard();
    }

    void check_conditions() const {
        for (Node *condition : conditions_) {
            if (!calls_.finds_in(condition))
                continue;
            refuse_if_rechecked();
            if (sources_ > 1 || (sources_ > 0 && drops_rows()) ||
                calls_.finds_among_terms(condition) ||
                std::ranges::count_if(conditions_,
                                      [&](Node *other) { return may_follow_call(other); }) > 1)
                refuse("in a condition beside a join, a limit or another condition", spends_in_vain,
                       hint_to_choose_first);
            if (sources_ > 0 && !contain_vars_of_level(condition, 0))
                refuse("in a condition that uses no column",
                       "It would be called for each row, and let only the first one through.",
                       hint_to_call_first);
        }
        if (calls_.finds_in(query_.havingQual) &&
            (drops_groups() || calls_.finds_among_terms(query_.havingQual)))
            refuse("in HAVING beside a limit or another condition", spends_in_vain,
                   hint_to_choose_first);
    }

    // Whether a condition tests a column of that subquery which is not a call's answer.
    bool filters_on_more_than_answers(int index, const Query &subquery) const {
        for (Node *condition : conditions_)
            for (const Var *column : items<Var>(pull_vars_of_level(condition, 0)))
                if (IsA(column, Var) && std::cmp_equal(column->varno, index) &&
                    !calls_.finds_in(get_tle_by_resno(subquery.targetList, column->varattno)))
                    return true;
        return false;
    }

    // A function in FROM keeps its result, but a subquery can be run again.
    void check_source(int index, const RangeTblEntry &source) const {
        auto *functions = reinterpret_cast<Node *>(source.functions);
        // Citus keeps numbers of its own in that field of a table's entry.
        auto *values =
            reinterpret_cast<Node *>(source.rtekind == RTE_VALUES ? source.values_lists : NIL);
        if (!calls_.finds_in(source.subquery) && !calls_.finds_in(values) &&
            !calls_.finds_in(functions))
            return;
        const bool is_lateral =
            source.lateral &&
            (contain_vars_of_level(functions, 0) || contain_vars_of_level(values, 0) ||
             contain_vars_of_level(reinterpret_cast<Node *>(source.subquery), 1));
        const bool runs_once = functions != nullptr && !is_lateral;
        const bool has_one_row = runs_once ? !expression_returns_set(functions)
                                           : !is_lateral && is_one_row(source.subquery);
        if ((!runs_once && (sources_ > (is_lateral ? 2 : 1) || rechecks_rows())) ||
            (!has_one_row && drops_rows()) ||
            (source.subquery != nullptr && filters_on_more_than_answers(index, *source.subquery)))
            refuse("in FROM beside a join, a filter, a limit or a row lock",
                   "It could be called twice for one row, or for rows that are then dropped.",
                   hint_to_choose_first);
        // The planner would reuse one row's answer for the next with equal arguments, volatile or
        // not, and has no other way to be told.
        if (is_lateral)
            set_config_option("enable_memoize", "off", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL,
                              true, 0, false);
    }

    void check_sources() const {
        if (sources_ < 2 && !drops_rows() && !rechecks_rows() && conditions_.empty())
            return;
        int index = 0;
        for (const RangeTblEntry *source : items<RangeTblEntry>(query_.rtable))
            check_source(++index, *source);
        for (const auto *named : items<CommonTableExpr>(drops_rows() ? query_.cteList : NIL))
            if (const auto *with = castNode(Query, named->ctequery);
                with->commandType == CMD_SELECT && !is_one_row(with) && calls_.finds_in(with))
                refuse("in a WITH query beside a limit", spends_in_vain, hint_to_choose_first);
    }

    // The planner computes volatile output after sorting, and so only for the rows within a limit.
    void check_output() const {
        if (rechecks_rows() &&
            (calls_.finds_in(query_.targetList) || calls_.finds_in(query_.mergeActionList)))
            refuse_if_rechecked();
        if (sources_ == 0 || !drops_rows())
            return;
        const bool reads_ahead = query_.hasAggs ? query_.groupClause != NIL : query_.hasWindowFuncs;
        const auto is_computed_early = [&](const TargetEntry *column) {
            return (drops_output() || reads_ahead || column->ressortgroupref != 0) &&
                   calls_.finds_in(column);
        };
        const auto groups_by_call = [&](const RangeTblEntry *source) {
            return calls_.finds_in(compat::grouping_expressions(*source));
        };
        if (std::ranges::any_of(items<TargetEntry>(query_.targetList), is_computed_early) ||
            std::ranges::any_of(items<RangeTblEntry>(query_.rtable), groups_by_call))
            refuse("for rows that a limit or a later step chooses from", spends_in_vain,
                   hint_to_choose_first);
    }

    void refuse_if_rechecked() const {
        if (rechecks_rows())
            refuse("in a statement that updates, deletes or locks rows",
                   "After a wait for a row it would be called again, and take itself for a retry.",
                   hint_to_call_first);
    }

    void refuse(const char *where, const char *why, const char *hint) const {
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("%s() cannot be called %s", get_func_name(function_), where),
                errdetail("%s", why), errhint("%s", hint));
    }

    const Query &query_;
    CallFinder calls_;
    Oid function_;
    int sources_ = 0;
    Vector<Node *> conditions_;
};

} // namespace

// It serves the proxy too, whose database does not have this extension.
UNVERSIONED_SQL_FUNCTION(check_call_position) {
    auto *request = reinterpret_cast<Node *>(PG_GETARG_POINTER(0));
    if (!IsA(request, SupportRequestSimplify))
        PG_RETURN_POINTER(nullptr);
    const auto &call = *castNode(SupportRequestSimplify, request);
    // Outside a query, as in a default, there is no root or only a blank one.
    if (call.root == nullptr || call.root->parse == nullptr ||
        call.root->parse->jointree == nullptr)
        PG_RETURN_POINTER(nullptr);

    const Oid support = fcinfo->flinfo->fn_oid;
    const bool was_inlined = !CallFinder{support, false}.finds_in(call.root->parse);
    for (const PlannerInfo *level = call.root; level != nullptr; level = level->parent_root)
        Level(*level->parse, {support, was_inlined}, call.fcall->funcid).check();
    PG_RETURN_POINTER(nullptr);
}

} // namespace advisory_ingest
