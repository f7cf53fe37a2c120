// An executable expression of one input value.
#pragma once

#include "server/cache.h"

namespace advisory_ingest {

inline Node *make_parameter(ParamKind kind, int number, Oid type) {
    Param *param = makeNode(Param);
    param->paramkind = kind;
    param->paramid = number;
    param->paramtype = type;
    param->paramtypmod = -1;
    param->paramcollid = get_typcollation(type);
    return reinterpret_cast<Node *>(param);
}

class Expression {
public:
    // The node that stands for the input in the tree given to the constructor.
    static Node *input(Oid type) { return make_parameter(PARAM_EXEC, 0, type); }

    explicit Expression(Node *tree) : context_(CreateStandaloneExprContext()) {
        context_->ecxt_param_exec_vals = allocate_zeroed<ParamExecData>(1).data();
        assign_expr_collations(nullptr, tree);
        state_ = ExecInitExpr(plan_and_watch(tree).tree, nullptr);
    }

    // The result is allocated in the current context.
    NullableDatum evaluate(Datum input = 0) const {
        context_->ecxt_param_exec_vals->value = input;
        NullableDatum result{};
        result.value = ExecEvalExpr(state_, context_, &result.isnull);
        return result;
    }

private:
    ExprContext *context_;
    ExprState *state_;
};

} // namespace advisory_ingest
