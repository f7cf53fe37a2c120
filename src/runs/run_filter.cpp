#include "runs/run_filter.h"

#include "server/random.h"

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
        const uint64 share =
            filter_pages * entries_per_page / std::max<uint64>(1, run.planned_entries());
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

// The seal's and the merge's run, each only if all of the page's range is written.
std::array<const Run *, 2> unfinished_runs(const Directory &directory, FilterPlace place) {
    const auto if_past = [&](const UnfinishedRun &output) {
        return scale(output.next_hash, place.pages) > place.number ? &output.run : nullptr;
    };
    return {if_past(directory.seal), if_past(directory.merge)};
}

// The runs whose bits the page should have.
template <typename Visit>
void for_each_run(const Directory &directory, FilterPlace place, Visit visit) {
    std::ranges::for_each(directory.runs(), visit);
    for (const Run *run : unfinished_runs(directory, place))
        if (run != nullptr)
            visit(*run);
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
    uint32 filter_pages; // the size for which it was filled
    // It has the bits of the runs that this version of the directory listed, and of these two.
    uint64 version;
    std::array<uint64, 2> unfinished;
    uint64 added; // the planned entries of all runs whose bits it has, listed or not
    std::array<Line, lines_per_page> lines; // each is one of the processor's

    bool has(const Run &run) const {
        return (run.published != 0 && run.published <= version) || run.id == unfinished[0] ||
               run.id == unfinished[1];
    }
};

FilterSize RunFilter::size_for(uint64 entries, FilterSize present) {
    static_assert(FilterSize::max_pages <= BlockList::capacity * BlockList::capacity);
    const uint32 wanted = std::min<uint64>(entries / entries_per_page + 1, FilterSize::max_pages);
    if (present.pages >= wanted - wanted / 8 && present.pages <= wanted + wanted / 2)
        return present;
    return {wanted, present.pages > 0 ? wanted : 0, present.pages};
}

BlockNumber RunFilter::create(const IndexPages &pages) {
    const auto root = pages.add_page<BlockList>();
    const BlockNumber block = root.block();
    root.release();
    return block;
}

// A slot is set once, to a page that is ready, so reading it needs no lock.
template <typename T>
BlockNumber RunFilter::child(IndexPage<BlockList> list, size_t slot) const {
    BlockNumber &block = list->blocks[slot];
    if (const BlockNumber known = __atomic_load_n(&block, __ATOMIC_ACQUIRE); known != 0)
        return known;
    list.lock(exclusive);
    if (block == 0) {
        const auto page = pages_.add_page<T>();
        __atomic_store_n(&block, page.block(), __ATOMIC_RELEASE);
        list.mark_dirty();
        page.release();
    }
    list.lock(BUFFER_LOCK_UNLOCK);
    return block;
}

// Adds the bits that the page lacks. If this stops midway, it still says that it lacks them.
bool RunFilter::update(FilterPage &page, FilterPlace place) const {
    static_assert(sizeof(FilterPage) == page_space);
    const Directory &directory = store_.directory();
    const Hash from = first_hash_of(place.number, place.pages);
    const Hash to = first_hash_of(place.number + 1, place.pages);
    Vector<Entry> found;
    found.reserve(entries_per_page);
    bool is_current = true;
    for_each_run(directory, place, [&](const Run &run) {
        if (!is_current || page.has(run))
            return;
        found.clear();
        is_current = store_.read(run, from, to, found);
        const RunBits bits(run, place.pages);
        for (const Entry &entry : found)
            bits.set(page.lines[line_of(entry.hash(), place.pages)], entry.hash());
        page.added += run.planned_entries();
    });
    pfree(found.data());
    if (is_current) {
        page.version = directory.version;
        std::ranges::transform(unfinished_runs(directory, place), page.unfinished.begin(),
                               [](const Run *run) { return run != nullptr ? run->id : 0; });
    }
    return is_current;
}

// Makes a locked page fit for looking up so many keys. False if the directory is outdated: a page
// that is ahead of it may lack the runs that were merged since.
bool RunFilter::prepare(IndexPage<FilterPage> page, FilterPlace place, size_t keys) const {
    const Directory &directory = store_.directory();
    uint64 wanted = 0;
    uint64 lacking = 0;
    for_each_run(directory, place, [&](const Run &run) {
        wanted += run.planned_entries();
        lacking += page->has(run) ? 0 : run.planned_entries();
    });
    // The bits of merged and dropped runs stay until they crowd the page.
    const bool starts_over =
        page->added + lacking > wanted + wanted / 8 && divide_at_random(keys, keys_per_fill) > 0;
    const bool is_fit = page->filter_pages == place.pages && lacking == 0 && !starts_over;
    if (!is_fit) {
        page.lock(BUFFER_LOCK_UNLOCK);
        page.lock(exclusive);
    }
    if (page->version > directory.version)
        return false;
    if (is_fit)
        return true;

    page.mark_dirty();
    if (page->filter_pages != place.pages || starts_over)
        *page = {FilterPage::expected_kind, place.pages, 0, {}, 0, {}};
    return update(*page, place);
}

// A page is pinned one turn early, so that it reaches the processor's cache meanwhile.
bool RunFilter::narrow(std::span<const Hash> hashes, std::span<RunSet> sets) const {
    if (hashes.empty())
        return true;
    const Directory &directory = store_.directory();
    const auto root = pages_.pin<BlockList>(root_);
    IndexPage<BlockList> list;
    size_t list_number = SIZE_MAX;
    const auto pin_page_of = [&](Hash hash) {
        const FilterPlace place = directory.filter.place_of(hash);
        if (list_number != place.number / BlockList::capacity) {
            list_number = place.number / BlockList::capacity;
            if (BufferIsValid(list.buffer))
                list.release();
            list = pages_.pin<BlockList>(child<BlockList>(root, list_number));
        }
        const auto page =
            pages_.read<FilterPage>(child<FilterPage>(list, place.number % BlockList::capacity));
        __builtin_prefetch(&page->kind);
        __builtin_prefetch(&page->lines[line_of(hash, place.pages)]);
        return page;
    };

    std::array<RunBits, Directory::max_runs> bits;
    uint32 size_of_bits = 0;
    bool is_current = true;
    IndexPage<FilterPage> next = pin_page_of(hashes[0]);
    for (size_t i = 0; i < hashes.size();) {
        CHECK_FOR_INTERRUPTS();
        const FilterPlace place = directory.filter.place_of(hashes[i]);
        size_t end = i + 1;
        while (end < hashes.size() && directory.filter.place_of(hashes[end]) == place)
            end++;
        const auto page = next;
        if (end < hashes.size())
            next = pin_page_of(hashes[end]);
        if (std::exchange(size_of_bits, place.pages) != place.pages)
            std::ranges::transform(directory.runs(), bits.begin(),
                                   [&](const Run &run) { return RunBits(run, place.pages); });

        page.lock(share);
        is_current = is_current && prepare(pages_.checked(page), place, end - i);
        for (; i < end; i++) {
            const Line &line = page->lines[line_of(hashes[i], place.pages)];
            for (RunSet rest = sets[i]; rest != 0; rest &= rest - 1)
                if (const int run = std::countr_zero(rest); !bits[run].are_set(line, hashes[i]))
                    sets[i] ^= RunSet{1} << run;
        }
        page.unlock_and_release();
    }
    list.release();
    root.release();
    return is_current;
}

} // namespace advisory_ingest
