#include "guard/leaf.h"

namespace advisory_ingest::guard {

void Leaf::lock() const {
    LockRelationOid(table_, AccessShareLock);
    LockRelationOid(index_, AccessShareLock);
}

bool Leaf::try_lock() const {
    return ConditionalLockRelationOid(table_, AccessShareLock) &&
           ConditionalLockRelationOid(index_, AccessShareLock);
}

bool Leaf::may_hold(IndexKey key, bool is_stale) {
    Relation index = index_open(index_, NoLock);
    if (peek_ == nullptr)
        peek_ = in_context(context_, [&] { return create<BTreePeek>(index); });
    // Our own transaction may have truncated the index.
    if (is_stale)
        peek_->forget_last_leaf();
    const bool found = peek_->may_hold(index, key);
    index_close(index, NoLock);
    return found;
}

std::span<const AttrNumber> Leaf::columns_for(TupleDesc top) {
    if (std::cmp_not_equal(columns_.size(), top->natts)) {
        const auto columns = in_context(context_, [&] { return allocate<AttrNumber>(top->natts); });
        for (int i = 0; i < top->natts; i++)
            columns[i] = get_attnum(table_, NameStr(TupleDescAttr(top, i)->attname));
        columns_ = columns;
    }
    return columns_;
}

} // namespace advisory_ingest::guard
