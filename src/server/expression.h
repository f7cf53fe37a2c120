// An executable expression of one input value.
#pragma once

#include "server/cache.h"

namespace advisory_ingest {

class Expression {
public:
    // The node that stands for the input in the tree given to the constructor.
    static Node *input(Oid type) {
        Param *param = makeNode(Param);
        param->paramkind = PARAM_EXEC;
        param->paramtype = type;
        param->paramtypmod = -1;
        param->paramcollid = get_typcollation(type);
        return reinterpret_cast<Node *>(param);
    }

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
