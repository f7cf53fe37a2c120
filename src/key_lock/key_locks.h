// Exclusive locks on any number of keys, until the transaction ends.
//
// A namespace has one lock of its own, and each key in it another. A caller shares the namespace's
// lock and then takes its keys' locks in one order. Where the lock table has no room for those (see
// key_lock/budget.h), it takes the namespace's lock exclusively, which covers every key in it.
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

enum class Waiting { allowed, never };

LockId lock_of_namespace(const char *name);
LockId lock_of_key(const char *namespace_name, const Argument &key);

// False, with nothing new held, if it would have had to wait.
bool lock_keys(const char *namespace_name, const Argument &keys, Waiting waiting);

} // namespace advisory_ingest
