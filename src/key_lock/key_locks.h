// Exclusive locks on any number of keys, until the transaction ends.
//
// A namespace has one lock of its own, and each key in it another. A caller either
//
//   - shares the namespace's lock and then takes its keys' locks in one order, or,
//   - where the lock table has no room for those (see key_lock/budget.h), takes the namespace's
//   lock
//     exclusively, which covers every key in it.
//
// A first call that goes the second way holds nothing while it waits, and all others take their
// locks in one order, so transactions of one call each cannot deadlock. A later call has to keep
// the shared lock while it waits for the exclusive one; if two transactions do that, the server's
// deadlock detector ends one.
//
// Tags have 64 bits of hash. A collision would make two keys one lock: a needless wait, never two
// holders of one key.
#pragma once

#include "keys/arguments.h"
#include "locking/locks.h"

namespace advisory_ingest {

class KeyNamespace {
public:
    enum class Waiting { allowed, never };

    explicit KeyNamespace(const char *name);

    LockId own_lock() const { return LockId::of_number(LockKind::user_namespace, hash_); }
    LockId lock_of(const Argument &key) const;

    // False, with nothing new held, if it would have had to wait.
    bool lock(const Argument &keys, Waiting waiting) const;

private:
    const char *name_;
    uint64 hash_;
};

} // namespace advisory_ingest
