#include "ledger/ledger.h"

#include "ledger/history.h"
#include "ledger/rebuild.h"
#include "ledger/upkeep.h"

namespace advisory_ingest {

namespace {

// More buckets would let more writers work at once, but make a small batch pay for a lock per key.
constexpr int bucket_bits = 4;
constexpr size_t max_buckets_per_step = 4;
// A step takes a further bucket only to avoid a log row that is mostly header.
constexpr size_t min_keys_per_step = 12;
// About as many uuids as fit in a log row.
constexpr size_t max_keys_per_step = 120;

uint32 bucket_of(Hash hash) {
    return hash >> (hash_bits - bucket_bits);
}

Relation open_log(const LedgerStorage &storage, const Subject &subject) {
    // A standby has no unlogged pages.
    if (RecoveryInProgress() || XactReadOnly)
        ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
                errmsg("cannot write to %s \"%s\" in a read-only transaction", subject.noun,
                       subject.name));
    return table_open(storage.log, NoLock);
}

} // namespace

class Ledger::Batch {
public:
    Batch(Ledger &ledger, Action action, Keys keys, std::span<const int64> marks)
        : ledger_(ledger), shape_(ledger.storage_.shape), action_(action), keys_(keys),
          marks_(marks), statuses_(allocate<KeyStatus>(keys.size())) {}

    Batch(Ledger &ledger, Keys keys, Revision revision) : Batch(ledger, Action::revise, keys, {}) {
        revision_ = revision;
        marks_ = revised_marks_ = allocate<int64>(keys.size());
        is_revised_ = allocate<bool>(keys.size());
    }

    std::span<KeyStatus> run() {
        std::span<const HashedKey> rest = distinct_keys();
        MemoryContext scratch = create_scratch_context();
        while (!rest.empty())
            in_scratch(scratch, [&] { rest = rest.subspan(run_step(rest)); });
        if (bytes_written_ > 0 && !ledger_.retention_.is_forever())
            in_scratch(scratch, [&] {
                Sweep{ledger_.index_, ledger_.retention_, cutoff_}.after_writing(bytes_written_);
            });
        MemoryContextDelete(scratch);

        for (KeyStatus &status : statuses_)
            status = statuses_[status.first];
        return statuses_;
    }

private:
    // The first of each set of equal keys, by hash. The others' statuses are pointed at it.
    std::span<const HashedKey> distinct_keys() {
        const std::span<HashedKey> all = hash_and_sort(keys_, ledger_.index_);
        size_t count = 0;
        for (const HashedKey key : all) {
            CHECK_FOR_INTERRUPTS();
            uint32 first = key.input;
            for (size_t i = count; first == key.input && i > 0 && all[i - 1].hash() == key.hash();
                 i--) {
                CHECK_FOR_INTERRUPTS();
                if (shape_.equal(keys_[all[i - 1].input], keys_[key.input]))
                    first = all[i - 1].input;
            }
            statuses_[key.input].first = first;
            if (first == key.input)
                all[count++] = key;
        }
        return all.first(count);
    }

    // Deals with some keys from the front, and returns how many.
    size_t run_step(std::span<const HashedKey> rest) {
        const size_t max_locks = std::min<size_t>(max_buckets_per_step, locks::headroom());
        Vector<LockId> buckets;
        size_t count = 0;
        for (; count < rest.size(); count++) {
            // Equal hashes have no order among themselves, so they must be claimed at once.
            const Hash hash = rest[count].hash();
            if (count >= max_keys_per_step && hash != rest[count - 1].hash())
                break;
            if (!buckets.empty() && buckets.back().slot == bucket_of(hash))
                continue;
            if (buckets.size() == max_locks || count >= min_keys_per_step)
                break;
            buckets.push_back({LockKind::ledger_bucket, ledger_.storage_.log, bucket_of(hash)});
        }

        const std::span<const HashedKey> step = rest.first(count);
        Probe probe(ledger_.index_, keys_, step);
        if (action_ == Action::peek || (expects_known_ && !IsolationIsSerializable())) {
            // Only writing and predicate locks need the locks, so a replay takes none.
            const bool in_doubt = TransactionIdIsValid(probe.run());
            if (action_ == Action::peek || !in_doubt)
                judge(step, probe.latest());
            if (action_ == Action::peek || (!in_doubt && are_all_known(step)))
                return count;
        }
        lock_and_probe(ledger_.subject_, buckets, [&] { return probe.run(); });
        const TimestampTz time = judge(step, probe.latest());
        if (revision_)
            for (const HashedKey &key : step) {
                const std::optional<int64> mark = (*revision_)(key.input, statuses_[key.input]);
                is_revised_[key.input] = mark.has_value();
                revised_marks_[key.input] = mark.value_or(0);
            }
        const size_t bytes = write(step, time);
        if (IsolationIsSerializable())
            track_dependencies(step, probe.latest());
        release_claim_locks(buckets);
        if (bytes > 0)
            tidy_up(step, probe.latest(), bytes);
        expects_known_ = action_ == Action::claim && are_all_known(step);
        return count;
    }

    bool are_all_known(std::span<const HashedKey> step) const {
        return std::ranges::all_of(
            step, [&](const HashedKey &key) { return statuses_[key.input].was_known; });
    }

    // Fills in the statuses, and returns a time later than every appearance of these keys.
    TimestampTz judge(std::span<const HashedKey> step,
                      std::span<const std::optional<Appearance>> latest) {
        TimestampTz now = ledger_.now_;
        for (size_t i = 0; i < step.size(); i++) {
            KeyStatus &status = statuses_[step[i].input];
            status = {step[i].input, false, false, 0};
            const std::optional<Appearance> &appearance = latest[i];
            if (!appearance)
                continue;
            now = appearance->time_after(now);
            if (ledger_.retention_.start(appearance->claimed_at, appearance->mark) < cutoff_ &&
                !appearance->is_own && keys_.width == shape_.width())
                continue;
            if (!appearance->is_tombstone || IsolationIsSerializable())
                require_visible_writer(ledger_.subject_, appearance->writer);
            if (appearance->is_tombstone)
                continue;
            status = {step[i].input, true, appearance->mark.has_value(),
                      appearance->mark.value_or(0)};
        }
        return now;
    }

    void track_dependencies(std::span<const HashedKey> step,
                            std::span<const std::optional<Appearance>> latest) const {
        Relation pages = table_open(ledger_.storage_.pages.table, AccessShareLock);
        for (size_t i = 0; i < step.size(); i++) {
            if (!statuses_[step[i].input].was_known || latest[i]->is_own)
                continue;
            // The index's seed can change before the reader is forgotten.
            const BlockNumber page = shape_.hash(keys_[step[i].input], 0) % MaxBlockNumber;
            if (!is_to_be_written(statuses_[step[i].input]))
                PredicateLockPage(pages, page, GetTransactionSnapshot());
            else
                CheckForSerializableConflictIn(pages, nullptr, page);
        }
        table_close(pages, NoLock);
    }

    bool is_to_be_written(const KeyStatus &status) const {
        if (action_ == Action::claim)
            return !status.was_known;
        if (action_ == Action::revise)
            return is_revised_[status.first];
        // Under SERIALIZABLE, a tombstone is how a concurrent claim learns that it was missed.
        return action_ != Action::forget || status.was_known || IsolationIsSerializable();
    }

    // Returns the size of the rows.
    size_t write(std::span<const HashedKey> step, TimestampTz time) {
        LogWriter writer(ledger_.log_, {shape_.columns.first(keys_.width)},
                         {time, action_ == Action::forget, action_ == Action::put_learned},
                         !marks_.empty(), step.size());
        const std::span<Hash> pending = allocate<Hash>(step.size());
        Vector<Entry> entries;
        entries.reserve(step.size());
        const auto write_row = [&] {
            const size_t count = writer.pending();
            const ItemPointerData row = writer.write_row();
            for (size_t position = 0; position < count; position++)
                entries.push_back({pending[position], row, position});
        };

        for (const HashedKey &key : step) {
            if (!is_to_be_written(statuses_[key.input]))
                continue;
            if (!writer.has_room_for(keys_[key.input]))
                write_row();
            pending[writer.pending()] = key.hash();
            writer.add(keys_[key.input], marks_.empty() ? 0 : marks_[key.input]);
        }
        if (writer.pending() > 0)
            write_row();
        ledger_.index_.add(entries);
        return writer.bytes_written();
    }

    void tidy_up(std::span<const HashedKey> step, std::span<const std::optional<Appearance>> latest,
                 size_t bytes) {
        size_t written = 0;
        for (size_t i = 0; i < step.size(); i++) {
            if (!is_to_be_written(statuses_[step[i].input]))
                continue;
            written++;
            if (latest[i])
                shorten_history(ledger_.index_, keys_[step[i].input], *latest[i]);
        }
        keep_up_after_writing(ledger_.index_, written, bytes);
        bytes_written_ += bytes;
    }

    Ledger &ledger_;
    KeyShape shape_;
    Action action_;
    Keys keys_;
    std::span<const int64> marks_;
    std::span<KeyStatus> statuses_;
    std::optional<Revision> revision_;
    std::span<int64> revised_marks_;
    std::span<bool> is_revised_;
    TimestampTz cutoff_ = ledger_.retention_.cutoff(ledger_.now_);
    size_t bytes_written_ = 0;
    bool expects_known_ = action_ == Action::claim;
};

Ledger::Ledger(const LedgerStorage &storage, Subject subject, Retention retention)
    : storage_(storage), subject_(subject), retention_(retention), log_(open_log(storage, subject)),
      index_(log_, storage) {
    on_behalf_of(subject_, [&] { complete_index(index_); });
    now_ = GetCurrentTimestamp();
}

void Ledger::close() {
    index_.close();
    table_close(log_, NoLock);
}

std::span<KeyStatus> Ledger::run(Action action, Keys keys, std::span<const int64> marks) {
    Assert(keys.width <= storage_.shape.width() && (marks.empty() || marks.size() == keys.size()));
    std::span<KeyStatus> statuses;
    on_behalf_of(subject_, [&] { statuses = Batch(*this, action, keys, marks).run(); });
    return statuses;
}

std::span<KeyStatus> Ledger::revise(Keys keys, Revision revision) {
    std::span<KeyStatus> statuses;
    on_behalf_of(subject_, [&] { statuses = Batch(*this, keys, revision).run(); });
    return statuses;
}

// The server's statistics need no shared memory of ours and no lock. No query scans this index, so
// its counters of tuples read and fetched are free for the purpose.
void Ledger::count_outcomes(size_t accepted, size_t duplicates) const {
    Relation index = index_.pages().relation();
    pgstat_count_index_tuples(index, accepted);
    for (size_t i = 0; i < duplicates; i++)
        pgstat_count_heap_fetch(index);
}

} // namespace advisory_ingest
