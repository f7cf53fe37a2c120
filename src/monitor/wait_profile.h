// A profile of what backends do and wait for, made by looking again and again.
#pragma once

#include "server/statement.h"

namespace advisory_ingest {

class WaitProfile {
public:
    // Backends that were found in the same situation. Any text but the event may be null.
    struct Line {
        uint64 hash;  // of the four texts
        uint64 doing; // a hash of event and query
        const char *event;
        const char *object;
        const char *query;
        const char *blocker_query;
        int64 samples;
        // One of the blockers: the one that has the majority, if any has.
        std::optional<int32> blocker;
        int64 blocker_lead;
    };

    // Returns when the duration is over. Both are in microseconds.
    void record(int64 duration, int64 period);

    // Most samples first.
    std::span<const Line *const> lines() const { return lines_; }
    int64 rounds() const { return rounds_; }
    int64 samples() const { return samples_; }

private:
    void look();
    void count(uint64 row);
    void finish();

    MemoryContext context_ = CurrentMemoryContext;
    Statement *activity_ =
        Statement::make("SELECT wait_event, object, query, blocker_query, blocker"
                        " FROM advisory_ingest.busy_backends",
                        {});
    HTAB *table_ = create_hash_table<Line, uint64>(context_);
    Vector<const Line *> lines_;
    int64 rounds_ = 0;
    int64 samples_ = 0;
};

} // namespace advisory_ingest
