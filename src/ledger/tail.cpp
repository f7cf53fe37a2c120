#include "ledger/tail.h"

namespace advisory_ingest {

void Tail::find(std::span<const Hash> hashes, Vector<Entry> &found) const {
    index_.find(hashes, found);
    for (Entry &entry : found)
        entry = untagged(entry);
}

uint64 Tail::count() const {
    uint64 count = 0;
    for (Hash next = 0; next < hash_end;)
        next = index_.visit_group(next, share, [&](const Group &group) { count += group.size(); });
    return count;
}

Hash Tail::read(Hash hash, uint64 epoch, Vector<Entry> &entries) const {
    entries.clear();
    int differing_bits = 0;
    const Hash end = index_.visit_group(hash, share, [&](const Group &group) {
        group.read(entries);
        differing_bits = hash_bits - static_cast<int>(group.head().depth);
    });
    size_t count = 0;
    for (const Entry entry : entries)
        if (entry.hash() >= hash && entry == tagged(entry, epoch))
            entries[count++] = untagged(entry);
    entries.truncate(count);
    sort_by_hash<Entry>(entries, differing_bits);
    return end;
}

Hash Tail::remove_epoch(Hash hash, uint64 epoch, size_t &visited) const {
    return index_.visit_group(hash, exclusive, [&](const Group &group) {
        visited += group.head().size();
        group.remove_if([&](const Entry &entry) { return entry == tagged(entry, epoch); });
    });
}

} // namespace advisory_ingest
