#include "ledger/index_pages.h"

#include "server/statement.h"

namespace advisory_ingest {

MetaPage IndexPages::read_meta() const {
    const auto meta = lock<MetaPage>(meta_block, share);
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

const char *IndexPages::repair_statement() const {
    return psprintf("REINDEX INDEX %s", qualified_name(RelationGetRelid(index_)));
}

void IndexPages::raise_damaged(BlockNumber block) const {
    // No catalog may be read here: the caller can hold buffer locks.
    const char *name = RelationGetRelationName(index_);
    ereport(ERROR, errcode(ERRCODE_INDEX_CORRUPTED),
            errmsg("index \"%s\" is damaged at block %u", name, block),
            errhint("No key is lost. REINDEX the index to repair it."));
    pg_unreachable();
}

} // namespace advisory_ingest
