// Telling other backends the name of what one waits for.
//
// A lock's tag has room for a hash, not for a name, and a name that is in no catalog cannot be
// looked up. So a backend that is about to wait spells the name out in the tags of a few shared
// locks, which block nobody: each has its position and seven bytes of the name. An observer finds
// them in the same snapshot of the lock table as the wait. This needs neither shared memory of our
// own nor a write, and costs nothing to a caller that does not wait. Like all of pg_locks, a label
// is visible to every role.
#pragma once

#include "locking/locks.h"

namespace advisory_ingest {

class Label {
public:
    // A name is cut to the length of an identifier.
    explicit Label(std::string_view name);

    int lock_count() const;
    // Both do nothing if it is done already.
    void show();
    void hide();

    // For observers: takes in one of a backend's locks of kind label, in any order.
    static void read_piece(const LockId &piece, NameData &name);

private:
    LockId piece(int position) const;

    std::string_view name_;
    bool shown_ = false;
};

} // namespace advisory_ingest
