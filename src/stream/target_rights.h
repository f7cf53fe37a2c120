// Whether the caller may send a key to a stream's target.
//
// A claim spends a key without inserting a row, and the answer for a known key comes without one
// too. Neither may reach a key that the target's grants or row security keep from the caller, so
// both are checked before the ledger is asked.
#pragma once

#include "stream/target_table.h"

namespace advisory_ingest {

// The statements that evaluate a target's policies, which differ from role to role.
class PolicyStatements {
public:
    // The result may last only as long as the current memory context.
    Statement &for_sql(const char *sql, std::span<const Oid> types);

private:
    struct Kept {
        std::string_view sql;
        Statement *statement;
    };
    Vector<Kept> kept_;
    MemoryContext context_ = CurrentMemoryContext;
};

// For one call.
class TargetRights {
public:
    // Raises unless the caller may insert keys at all. With has_rows, the INSERT will check what
    // policies say of the other columns; without, a key must pass whatever those hold.
    TargetRights(const Target &target, PolicyStatements &statements, bool has_rows);

    void require(Key key) {
        if (policy_ != nullptr)
            evaluate_policy(key);
    }

private:
    Expr *on_key_alone(Expr *condition);
    void prepare_policy(Relation table, PolicyStatements &statements);
    void evaluate_policy(Key key);

    const Target &target_;
    bool has_rows_;
    Statement *policy_ = nullptr;
    Vector<size_t> parts_read_; // of the key, by the policy
    bool reads_other_columns_ = false;
    std::span<Datum> last_passed_;
};

} // namespace advisory_ingest
