// Refusing a call whose effect could be parted from the use of its answer.
//
// A claim, a take or a release answers "yes" only once. The planner decides which rows reach a
// condition, and the executor evaluates an UPDATE's expressions again after it has waited for a
// row. There a call could spend its key for a row that is then dropped, or answer "no" to itself.
// So these functions have a planner support function, which sees each query that calls them.
#include "server/catalog.h"
#include "server/list.h"
#include "server/memory.h"

namespace advisory_ingest {

namespace {

// Finds the calls that run each time an expression or a subquery does.
struct CallFinder {
    Oid support_function;
    bool counts_sql_functions; // as the planner may inline one that makes a call

    bool finds_in(const void *tree) const {
        return walk(static_cast<Node *>(const_cast<void *>(tree)), const_cast<CallFinder *>(this));
    }

    bool is_call(Oid function) const {
        if (get_func_support(function) == support_function)
            return true;
        return counts_sql_functions && func_volatile(function) == PROVOLATILE_VOLATILE &&
               language_of(function) == SQLlanguageId;
    }

    static Oid language_of(Oid function) {
        HeapTuple row = catalog_row(PROCOID, function);
        const Oid language = reinterpret_cast<Form_pg_proc>(GETSTRUCT(row))->prolang;
        ReleaseSysCache(row);
        return language;
    }

    // The server runs these once, and keeps the result also over a wait for a row.
    static bool is_init_plan(const SubLink &link) {
        return link.subLinkType != ANY_SUBLINK && link.subLinkType != ALL_SUBLINK &&
               !contain_vars_of_level(link.subselect, 1);
    }

    // NOLINTNEXTLINE(misc-no-recursion): the walkers check the stack.
    static bool walk(Node *node, void *self) {
        const auto &finder = *static_cast<const CallFinder *>(self);
        if (node == nullptr)
            return false;
        if (IsA(node, FuncExpr) && finder.is_call(castNode(FuncExpr, node)->funcid))
            return true;
        if (IsA(node, SubLink) && is_init_plan(*castNode(SubLink, node)))
            return finder.finds_in(castNode(SubLink, node)->testexpr);
        if (IsA(node, Query))
            return compat::walk_query(castNode(Query, node), walk, self, QTW_IGNORE_CTE_SUBQUERIES);
        return compat::walk_expression(node, walk, self);
    }
};

constexpr const char *hint_to_choose_first =
    "Choose the rows in a MATERIALIZED WITH query that has every join, filter and limit. Then make "
    "the call the only condition on its rows.";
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
            for (const ListCell &item : cells(castNode(FromExpr, from)->fromlist))
                collect(static_cast<Node *>(item.ptr_value));
            add_condition(castNode(FromExpr, from)->quals);
        }
    }

    // NOLINTNEXTLINE(misc-no-recursion): no deeper than the query's parentheses.
    void add_condition(Node *condition) {
        if (condition == nullptr)
            return;
        if (!IsA(condition, List) && !is_andclause(condition))
            return conditions_.push_back(condition);
        for (const ListCell &term :
             cells(IsA(condition, List) ? castNode(List, condition)
                                        : castNode(BoolExpr, condition)->args))
            add_condition(static_cast<Node *>(term.ptr_value));
    }

    bool rechecks_rows() const {
        return (query_.commandType != CMD_SELECT && query_.commandType != CMD_INSERT) ||
               query_.rowMarks != NIL;
    }

    bool has_limit() const { return query_.limitCount != nullptr; }

    // Whether rows can be dropped even after their output has been computed.
    bool drops_output() const {
        const auto *set = reinterpret_cast<const SetOperationStmt *>(query_.setOperations);
        return query_.limitOffset != nullptr || query_.hasDistinctOn ||
               (set != nullptr && set->op != SETOP_UNION);
    }

    bool drops_rows() const {
        return drops_output() || has_limit() || query_.havingQual != nullptr;
    }

    // A condition that is the same for all rows is tested before any other.
    static bool varies(Node *condition) {
        return contain_vars_of_level(condition, 0) || contain_volatile_functions(condition);
    }

    void check_conditions() const {
        for (Node *condition : conditions_) {
            if (!calls_.finds_in(condition))
                continue;
            refuse_if_rechecked();
            if (sources_ > 1 || (sources_ > 0 && drops_rows()) ||
                std::ranges::count_if(conditions_, varies) > 1)
                refuse("in a condition beside a join, a limit or another condition",
                       "It could spend keys for rows that are then dropped.", hint_to_choose_first);
            if (sources_ > 0 && !contain_vars_of_level(condition, 0))
                refuse("in a condition that uses no column",
                       "It would be called for each row, and let only the first one through.",
                       hint_to_call_first);
        }
        if (calls_.finds_in(query_.havingQual) &&
            (has_limit() || drops_output() || is_andclause(query_.havingQual)))
            refuse("in HAVING beside a limit or another condition",
                   "It could spend keys for groups that are then dropped.", hint_to_choose_first);
    }

    // A function in FROM keeps its result, and a WITH query too, but a subquery can be run again.
    void check_sources() const {
        if (sources_ < 2 && !drops_rows() && !rechecks_rows())
            return;
        for (const ListCell &cell : cells(query_.rtable)) {
            const auto &source = *lfirst_node(RangeTblEntry, &cell);
            const bool is_lateral =
                source.lateral &&
                (contain_vars_of_level(reinterpret_cast<Node *>(source.functions), 0) ||
                 contain_vars_of_level(reinterpret_cast<Node *>(source.subquery), 1));
            if (!calls_.finds_in(source.subquery) && !calls_.finds_in(source.values_lists) &&
                !(is_lateral && calls_.finds_in(source.functions)))
                continue;
            if (sources_ > (is_lateral ? 2 : 1) || drops_rows() || rechecks_rows())
                refuse("in FROM beside a join, a limit or a row lock",
                       "It could be called twice for one row, or for rows that are then dropped.",
                       hint_to_choose_first);
        }
    }

    // The planner computes volatile output after sorting, and so only for the rows within a limit.
    void check_output() const {
        if (rechecks_rows() &&
            (calls_.finds_in(query_.targetList) || calls_.finds_in(query_.mergeActionList)))
            refuse_if_rechecked();
        const bool reads_ahead = query_.hasAggs ? query_.groupClause != NIL : query_.hasWindowFuncs;
        if (sources_ == 0 || !drops_rows())
            return;
        for (const ListCell &cell : cells(query_.targetList)) {
            const auto *column = lfirst_node(TargetEntry, &cell);
            if ((drops_output() || reads_ahead || column->ressortgroupref != 0) &&
                calls_.finds_in(column))
                refuse("for rows that a limit or a later step chooses from",
                       "It could spend keys for rows that are then dropped.", hint_to_choose_first);
        }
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
