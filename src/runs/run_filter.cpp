#include "runs/run_filter.h"

namespace advisory_ingest {

namespace {

constexpr uint64 bits_per_entry = 10;

using Line = std::array<uint64, 8>;
constexpr size_t bits_per_line = sizeof(Line) * BITS_PER_BYTE;
constexpr size_t lines_per_page = BLCKSZ / sizeof(Line) - 1;
constexpr uint64 entries_per_page = lines_per_page * bits_per_line / bits_per_entry;

// The bits that stand for the hashes of one run.
class RunBits {
public:
    RunBits() = default;
    // A false hit costs a page whatever the run's size. So a small run sets more bits for each
    // entry, which makes its false hits rare and fills the filter little.
    RunBits(const Run &run, uint32 filter_pages) : salt_(run.id * 0x9E3779B97F4A7C15) {
        const uint64 share = filter_pages * entries_per_page / std::max<uint64>(1, run.entries);
        count_ = std::clamp(2 + static_cast<int>(std::bit_width(share)), 5, 10);
    }

    void set(Line &line, Hash hash) const {
        uint64 state = first_state(hash);
        for (int i = 0; i < count_; i++, state *= multiplier)
            line[state >> 61] |= uint64{1} << (state >> 55 & 63);
    }
    // Several at a time, as a branch on each bit could not be predicted.
    bool are_set(const Line &line, Hash hash) const {
        uint64 state = first_state(hash);
        const auto test = [&](int count) {
            uint64 all = 1;
            for (int i = 0; i < count; i++, state *= multiplier)
                all &= line[state >> 61] >> (state >> 55 & 63);
            return all != 0;
        };
        return test(5) && test(count_ - 5);
    }

private:
    static constexpr uint64 multiplier = 0xD1342543DE82EF95;

    uint64 first_state(Hash hash) const {
        const uint64 mixed = (hash + salt_) * 0xBF58476D1CE4E5B9;
        return (mixed ^ mixed >> 32) * multiplier;
    }

    uint64 salt_;
    int count_;
};

size_t line_of(Hash hash, uint32 filter_pages) {
    return scale(hash * filter_pages % hash_end, lines_per_page);
}

Hash first_hash_of(uint32 page, uint32 filter_pages) {
    return (page * hash_end + filter_pages - 1) / filter_pages;
}

} // namespace

// Two levels of these lead from a page's number to its block; 0 if it has none yet.
struct RunFilter::BlockList {
    static constexpr PageKind expected_kind = PageKind::block_list;
    static constexpr size_t capacity = (page_space - sizeof(PageKind)) / sizeof(BlockNumber);

    PageKind kind;
    std::array<BlockNumber, capacity> blocks;
};

struct RunFilter::FilterPage {
    static constexpr PageKind expected_kind = PageKind::filter;

    PageKind kind;
    uint32 filter_pages;          // the size for which it was filled
    uint64 last_published;        // it has the runs of the directories that say the same
    uint64 added;                 // the total size of the runs whose bits it has, listed or not
    std::array<char, 16> padding; // so that each line is one of the processor's
    std::array<Line, lines_per_page> lines;
};

uint32 RunFilter::pages_for(uint64 entries, uint32 present) {
    static_assert(Directory::max_filter_pages <= BlockList::capacity * BlockList::capacity);
    const uint64 wanted =
        std::min<uint64>(entries / entries_per_page + 1, Directory::max_filter_pages);
    const bool will_do = present >= wanted - wanted / 8 && present <= wanted + wanted / 2;
    return will_do ? present : wanted;
}

BlockNumber RunFilter::create(const IndexPages &pages) {
    const auto root = pages.add_page<BlockList>();
    const BlockNumber block = root.block();
    root.release();
    return block;
}

template <typename T>
BlockNumber RunFilter::child(IndexPage<BlockList> list, size_t slot) const {
    list.lock(share);
    if (list->blocks[slot] == 0) {
        list.lock(BUFFER_LOCK_UNLOCK);
        list.lock(exclusive);
    }
    if (list->blocks[slot] == 0) {
        const auto page = pages_.add_page<T>();
        list->blocks[slot] = page.block();
        list.mark_dirty();
        page.release();
    }
    const BlockNumber block = list->blocks[slot];
    list.lock(BUFFER_LOCK_UNLOCK);
    return block;
}

// The page is locked exclusively. If this stops midway, the page is still behind the directory.
bool RunFilter::update(IndexPage<FilterPage> page, uint32 number) const {
    static_assert(sizeof(FilterPage) <= page_space);
    const Directory &directory = store_.directory();
    page.mark_dirty();

    // The bits of merged and dropped runs stay until they crowd the page.
    uint64 added = page->added;
    for (const Run &run : directory.runs())
        added += run.published > page->last_published ? run.entries : 0;
    const uint64 entries = entries_of(directory.runs());
    if (page->filter_pages != directory.filter_pages || added > entries + entries / 8) {
        *page = {FilterPage::expected_kind, directory.filter_pages, 0, 0, {}, {}};
        added = entries;
    }

    const Hash from = first_hash_of(number, directory.filter_pages);
    const Hash to = first_hash_of(number + 1, directory.filter_pages);
    Vector<Entry> found;
    found.reserve(entries_per_page);
    bool is_current = true;
    for (const Run &run : directory.runs()) {
        found.clear();
        if (is_current && run.published > page->last_published)
            is_current = store_.read(run, from, to, found);
        const RunBits bits(run, directory.filter_pages);
        for (const Entry &entry : found)
            bits.set(page->lines[line_of(entry.hash(), directory.filter_pages)], entry.hash());
    }
    pfree(found.data());
    if (is_current) {
        page->added = added;
        page->last_published = directory.last_published;
    }
    return is_current;
}

bool RunFilter::narrow(std::span<const Hash> hashes, std::span<RunSet> sets) const {
    const Directory &directory = store_.directory();
    const auto number_of = [&](size_t i) { return scale(hashes[i], directory.filter_pages); };
    const auto root = pages_.pin<BlockList>(root_);
    std::array<RunBits, Directory::max_runs> bits;
    std::ranges::transform(directory.runs(), bits.begin(),
                           [&](const Run &run) { return RunBits(run, directory.filter_pages); });
    IndexPage<BlockList> list;
    bool is_current = true;

    for (size_t i = 0; i < hashes.size() && is_current;) {
        CHECK_FOR_INTERRUPTS();
        const uint32 number = number_of(i);
        if (i == 0 || number / BlockList::capacity != number_of(i - 1) / BlockList::capacity) {
            if (i > 0)
                list.release();
            list = pages_.pin<BlockList>(child<BlockList>(root, number / BlockList::capacity));
        }
        const auto page =
            pages_.lock<FilterPage>(child<FilterPage>(list, number % BlockList::capacity), share);
        if (page->last_published < directory.last_published) {
            page.lock(BUFFER_LOCK_UNLOCK);
            page.lock(exclusive);
        }
        // A page that is ahead may lack the runs that were merged since.
        is_current = page->last_published < directory.last_published
                         ? update(page, number)
                         : page->last_published == directory.last_published;

        for (; i < hashes.size() && number_of(i) == number; i++) {
            const Line &line = page->lines[line_of(hashes[i], directory.filter_pages)];
            for (RunSet rest = sets[i]; rest != 0; rest &= rest - 1)
                if (const int place = std::countr_zero(rest); !bits[place].are_set(line, hashes[i]))
                    sets[i] ^= RunSet{1} << place;
        }
        page.unlock_and_release();
    }
    if (BufferIsValid(list.buffer))
        list.release();
    root.release();
    return is_current;
}

} // namespace advisory_ingest
