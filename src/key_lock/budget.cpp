#include "key_lock/budget.h"

namespace advisory_ingest::budget {

namespace {

// The lock table has one share for each of these.
int share_count() {
    return MaxBackends + max_prepared_xacts;
}

LockId permit(int number) {
    return {LockKind::permit, 0, static_cast<uint32>(number), InvalidOid};
}

int permits_held() {
    int held = 0;
    for (int number = 0; number < permit_count(); number++)
        held += locks::is_held(permit(number)) ? 1 : 0;
    return held;
}

int permits_per_transaction() {
    return permit_count() * 2 / 3;
}

} // namespace

int64 table_capacity() {
    return int64{max_locks_per_xact} * share_count();
}

int permit_count() {
    return share_count() / 2;
}

int locks_per_permit() {
    return max_locks_per_xact - 1;
}

int64 largest_reservation() {
    return max_locks_per_xact / 2 + int64{permits_per_transaction()} * locks_per_permit();
}

std::optional<Reservation> Reservation::make(int64 count, Need need) {
    Reservation reservation;
    int64 missing = count - locks::spare();
    if (missing <= 0)
        return reservation;
    if (need == Need::optional &&
        missing > int64{permits_per_transaction() - permits_held()} * locks_per_permit())
        return std::nullopt;

    for (int number = 0; number < permit_count() && missing > 0; number++) {
        const LockId lock = permit(number);
        if (locks::is_held(lock) || locks::try_acquire(lock) == LOCKACQUIRE_NOT_AVAIL)
            continue;
        reservation.permits_.push_back(lock);
        missing -= locks_per_permit();
    }
    if (missing <= (need == Need::essential ? max_locks_per_xact / 2 : 0))
        return reservation;
    reservation.cancel();
    return std::nullopt;
}

void Reservation::keep(int count) const {
    locks::count_kept(count - static_cast<int>(permits_.size()) * locks_per_permit());
}

void Reservation::cancel() const {
    for (const LockId &lock : permits_)
        locks::release(lock);
}

} // namespace advisory_ingest::budget
