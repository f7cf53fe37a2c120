#include "key_lock/key_locks.h"

#include "engine/budget.h"
#include "engine/key_reader.h"
#include "engine/label.h"

namespace advisory_ingest {

namespace {

using budget::Need;
using budget::Reservation;
using Waiting = KeyNamespace::Waiting;

LockId key_lock(uint64 hash) {
    return LockId::of_number(LockKind::user_key, hash);
}

// Calls visit with the hash of each key's text.
template <typename Visit>
void hash_keys(const Argument &keys, uint64 seed, Visit visit) {
    const KeyReader reader(std::array{ColumnType{TEXTOID}});
    MemoryContext scratch = create_scratch_context();
    keys.for_each([&](size_t index) {
        in_scratch(scratch, [&] {
            Datum key = 0;
            reader.read(keys, index, {&key, 1});
            const char *text = DatumGetPointer(key);
            visit(hash_of({VARDATA_ANY(text), VARSIZE_ANY_EXHDR(text)}, seed));
        });
    });
    MemoryContextDelete(scratch);
}

// The keys' hashes, ascending and without repeats; nothing if there are more than limit. All keys
// are checked, but a million of them are neither stored nor sorted.
std::optional<std::span<uint64>> distinct_hashes(const Argument &keys, uint64 seed, size_t limit) {
    const std::span<uint64> hashes = allocate<uint64>(std::min(keys.size(), 2 * limit));
    size_t count = 0;
    bool too_many = false;
    const auto drop_repeats = [&] {
        const std::span<uint64> filled = hashes.first(count);
        std::ranges::sort(filled);
        count -= std::ranges::unique(filled).size();
        too_many = count > limit;
    };
    hash_keys(keys, seed, [&](uint64 hash) {
        if (!too_many && count == hashes.size())
            drop_repeats();
        if (!too_many)
            hashes[count++] = hash;
    });
    if (!too_many)
        drop_repeats();
    return too_many ? std::nullopt : std::optional(hashes.first(count));
}

// One call's dealings with the lock manager.
class Attempt {
public:
    Attempt(const char *name, LockId namespace_lock, Waiting waiting)
        : label_(name), namespace_lock_(namespace_lock), waiting_(waiting),
          was_sharing_(locks::is_held(namespace_lock, ShareLock)) {}

    bool run(std::optional<std::span<uint64>> hashes) {
        if (locks::is_held(namespace_lock_))
            return true;
        const Outcome outcome = hashes ? lock_each(*hashes) : Outcome::no_room;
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

    Outcome lock_each(std::span<uint64> hashes) {
        if (was_sharing_) {
            const auto is_held = [](uint64 hash) { return locks::is_held(key_lock(hash)); };
            hashes = hashes.first(hashes.size() - std::ranges::remove_if(hashes, is_held).size());
            return hashes.empty() ? Outcome::locked : lock_new_keys(hashes);
        }
        // This comes before the permits, or those who queue behind an exclusive holder would use up
        // the budget and send each other the exclusive way.
        if (!take(namespace_lock_, ShareLock))
            return Outcome::busy;
        const Outcome outcome = lock_new_keys(hashes);
        if (outcome != Outcome::locked)
            locks::release(namespace_lock_, ShareLock);
        return outcome;
    }

    Outcome lock_new_keys(std::span<const uint64> hashes) {
        const int slots = static_cast<int>(hashes.size()) + namespace_slots();
        const auto room = Reservation::make(slots + label_.lock_count(), Need::optional);
        if (!room)
            return Outcome::no_room;
        for (size_t taken = 0; taken < hashes.size(); taken++) {
            CHECK_FOR_INTERRUPTS();
            if (take(key_lock(hashes[taken])))
                continue;
            for (const uint64 hash : hashes.first(taken))
                locks::release(key_lock(hash));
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

KeyNamespace::KeyNamespace(const char *name) : name_(name), hash_(hash_of(name, 0)) {}

LockId KeyNamespace::lock_of(const Argument &key) const {
    LockId lock{};
    hash_keys(key, hash_, [&](uint64 hash) { lock = key_lock(hash); });
    return lock;
}

bool KeyNamespace::lock(const Argument &keys, Waiting waiting) const {
    if (keys.size() == 0)
        return true;
    const auto hashes = distinct_hashes(keys, hash_, budget::largest_reservation());

    // The locks go straight to the transaction or savepoint. A portal's could end before it, with a
    // failed cursor, although later calls rely on them. After an error the server resets the owner.
    ResourceOwner owner = std::exchange(CurrentResourceOwner, CurTransactionResourceOwner);
    bool locked = false;
    with_error_context([&] { errcontext("locking keys in namespace \"%s\"", name_); },
                       [&] { locked = Attempt(name_, own_lock(), waiting).run(hashes); });
    CurrentResourceOwner = owner;
    return locked;
}

} // namespace advisory_ingest
