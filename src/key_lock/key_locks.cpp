#include "key_lock/key_locks.h"

#include "key_lock/budget.h"
#include "key_lock/key_set.h"
#include "keys/keys.h"
#include "locking/label.h"

namespace advisory_ingest {

namespace {

using budget::Need;
using budget::Reservation;

// One call's dealings with the lock manager.
class Attempt {
public:
    Attempt(const char *name, LockId namespace_lock, Waiting waiting)
        : label_(name), namespace_lock_(namespace_lock), waiting_(waiting),
          was_sharing_(locks::is_held(namespace_lock, ShareLock)) {}

    bool run(std::optional<std::span<KeyLock>> keys) {
        if (locks::is_held(namespace_lock_))
            return true;
        const Outcome outcome = keys ? lock_each(*keys) : Outcome::no_room;
        const bool locked = outcome == Outcome::no_room ? lock_all() : outcome == Outcome::locked;
        label_.hide();
        return locked;
    }

private:
    enum class Outcome { locked, busy, no_room };

    bool take(const LockId &lock, LOCKMODE mode = ExclusiveLock) {
        if (locks::try_acquire(lock, mode) != LOCKACQUIRE_NOT_AVAIL)
            return true;
        if (waiting_ == Waiting::never)
            return false;
        label_.show();
        locks::acquire(lock, mode);
        return true;
    }

    // Both modes of the namespace's lock use one slot.
    int namespace_slots() const { return was_sharing_ ? 0 : 1; }

    Outcome lock_each(std::span<KeyLock> keys) {
        if (was_sharing_) {
            const auto is_held = [](const KeyLock &key) { return locks::is_held(key.id()); };
            keys = keys.first(keys.size() - std::ranges::remove_if(keys, is_held).size());
            return keys.empty() ? Outcome::locked : lock_new_keys(keys);
        }
        // This comes before the permits, or those who queue behind an exclusive holder would use up
        // the budget and send each other the exclusive way.
        if (!take(namespace_lock_, ShareLock))
            return Outcome::busy;
        const Outcome outcome = lock_new_keys(keys);
        if (outcome != Outcome::locked)
            locks::release(namespace_lock_, ShareLock);
        return outcome;
    }

    Outcome lock_new_keys(std::span<const KeyLock> keys) {
        const int slots = static_cast<int>(keys.size()) + namespace_slots();
        const auto room = Reservation::make(slots + label_.lock_count(), Need::optional);
        if (!room)
            return Outcome::no_room;
        for (size_t taken = 0; taken < keys.size(); taken++) {
            CHECK_FOR_INTERRUPTS();
            if (take(keys[taken].id()))
                continue;
            for (const KeyLock &key : keys.first(taken))
                locks::release(key.id());
            room->cancel();
            return Outcome::busy;
        }
        room->keep(slots);
        return Outcome::locked;
    }

    bool lock_all() {
        const auto room =
            Reservation::make(namespace_slots() + label_.lock_count(), Need::essential);
        if (!room)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                    errmsg("too many key lock namespaces in one transaction"),
                    errdetail("Each needs a slot in the server's lock table, which has no room."),
                    errhint("Move the varying part of the namespace into the keys, or increase "
                            "max_locks_per_transaction."));
        if (!take(namespace_lock_)) {
            room->cancel();
            return false;
        }
        room->keep(namespace_slots());
        return true;
    }

    Label label_;
    LockId namespace_lock_;
    Waiting waiting_;
    bool was_sharing_;
};

} // namespace

LockId lock_of_namespace(const char *name) {
    return LockId::of_number(LockKind::user_namespace, hash_of(name, 0));
}

LockId lock_of_key(const char *namespace_name, const Argument &key) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    return key_locks_of(key, lock_of_namespace(namespace_name).number(), 1)->front().id();
}

bool lock_keys(const char *namespace_name, const Argument &keys, Waiting waiting) {
    // Only a function that is wrongly marked PARALLEL SAFE gets here.
    if (IsParallelWorker())
        ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
                errmsg("cannot lock keys in a parallel worker"),
                errdetail("Its locks would end before the transaction does."),
                errhint("Mark the calling function PARALLEL UNSAFE."));
    if (keys.size() == 0)
        return true;
    const LockId whole = lock_of_namespace(namespace_name);
    const auto wanted = key_locks_of(keys, whole.number(), budget::largest_reservation());

    // The locks go straight to the transaction or savepoint. A portal's could end before it, with a
    // failed cursor, although later calls rely on them. After an error the server resets the owner.
    ResourceOwner owner = std::exchange(CurrentResourceOwner, CurTransactionResourceOwner);
    bool locked = false;
    with_error_context([&] { errcontext("locking keys in namespace \"%s\"", namespace_name); },
                       [&] { locked = Attempt(namespace_name, whole, waiting).run(wanted); });
    CurrentResourceOwner = owner;
    return locked;
}

} // namespace advisory_ingest
