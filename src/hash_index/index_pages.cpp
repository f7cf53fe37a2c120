#include "hash_index/index_pages.h"

namespace advisory_ingest {

namespace {

// Only a clean shutdown saves the statistics, so any other start resets them. A reset by hand looks
// the same, and costs a needless rebuild after the next restart.
TimestampTz last_unclean_start() {
    return pgstat_fetch_stat_archiver()->stat_reset_timestamp;
}

} // namespace

uint64 draw_seed() {
    uint64 seed = 0;
    if (!pg_strong_random(&seed, sizeof seed))
        elog(ERROR, "could not draw a random seed");
    return seed;
}

// Recovery empties unlogged relations, but pg_resetwal skips recovery and leaves whichever pages
// had reached the disk. So the first reader after each start checks that the shutdown was clean.
MetaPage IndexPages::read_meta() const {
    const auto meta = lock<MetaPage>(meta_block, share);
    if (meta->server_start != PgStartTime) {
        meta.lock(BUFFER_LOCK_UNLOCK);
        const TimestampTz unclean_start = last_unclean_start();
        meta.lock(exclusive);
        if (meta->server_start != PgStartTime) {
            if (meta->last_unclean_start != 0 && meta->last_unclean_start != unclean_start)
                meta->state = IndexState::discarded;
            meta->server_start = PgStartTime;
            meta->last_unclean_start = unclean_start;
            meta.mark_dirty();
            FlushOneBuffer(meta.buffer);
        }
    }
    const MetaPage copy = *meta;
    meta.unlock_and_release();
    return copy;
}

void IndexPages::create_meta(ForkNumber fork) const {
    const IndexPage<MetaPage> meta{
        ReadBufferExtended(index_, fork, P_NEW, RBM_ZERO_AND_LOCK, nullptr)};
    START_CRIT_SECTION();
    meta.format();
    if (fork == INIT_FORKNUM)
        log_newpage_buffer(meta.buffer, true);
    END_CRIT_SECTION();
    // Or pg_resetwal would leave a page of zeros.
    FlushOneBuffer(meta.buffer);
    meta.unlock_and_release();
}

// The metapage's lock also serves as the relation's extension lock.
Buffer IndexPages::lock_unused_block() const {
    Buffer buffer = InvalidBuffer;
    change_meta([&](MetaPage &meta) {
        const bool exists = meta.blocks_in_use < RelationGetNumberOfBlocks(index_);
        buffer = ReadBufferExtended(index_, MAIN_FORKNUM, exists ? meta.blocks_in_use : P_NEW,
                                    RBM_ZERO_AND_LOCK, nullptr);
        meta.blocks_in_use = BufferGetBlockNumber(buffer) + 1;
    });
    return buffer;
}

void IndexPages::raise_damaged(BlockNumber block) const {
    // No catalog may be read here: the caller can hold buffer locks.
    const char *name = RelationGetRelationName(index_);
    ereport(ERROR, errcode(ERRCODE_INDEX_CORRUPTED),
            errmsg("index \"%s\" is damaged at block %u", name, block),
            errhint("No key is lost. REINDEX the index to repair it."));
}

} // namespace advisory_ingest
