// Whether the caller may send a key to a stream's target.
//
// A claim spends a key without inserting a row, and the answer for a known key comes without one
// too. Neither may reach a key that the target's grants or row security keep from the caller, so
// both are checked before the ledger is asked.
#pragma once

#include "server/row_security.h"
#include "stream/target_table.h"

namespace advisory_ingest {

// For one call.
class TargetRights {
public:
    // Raises unless the caller may insert keys at all. With has_rows, the INSERT will check what
    // policies say of the other columns; without, a key must pass whatever those hold.
    TargetRights(const Target &target, bool has_rows);

    void require(Key key) {
        if (policy_ != nullptr)
            evaluate_policy(key);
    }

private:
    void evaluate_policy(Key key);

    const Target &target_;
    RowExpression *policy_ = nullptr;
    MemoryContext scratch_ = nullptr;
    std::span<Datum> values_; // a row with the last key
    std::span<bool> nulls_;
    bool key_has_passed_ = false;
    Vector<size_t> parts_read_;  // of the key, by the policy
    bool lacks_columns_ = false; // the policy reads some that a claim does not have
};

// Whether grants and policies are sure to let the caller insert that row, whatever its other
// columns hold. An INSERT that fails need not have got as far as its policies.
bool may_insert_row(const Target &target, std::span<const Cell> row);
// Likewise for any row at all.
bool may_insert_every_row(const Target &target);

} // namespace advisory_ingest
