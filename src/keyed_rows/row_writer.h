// Inserting the rows that get-or-create does not find, with the caller's rights.
#pragma once

#include "keys/index_key.h"
#include "server/insertion.h"

namespace advisory_ingest::keyed_rows {

// A row of the target table, with a value for each of its columns, dropped ones included.
struct Row {
    std::span<Datum> values;
    std::span<bool> nulls;

    static Row of_nulls(TupleDesc description);
};

// A row that a caller asks for. The columns that are not given take their defaults.
struct WantedRow {
    Row row;
    Bitmapset *given = nullptr; // attribute numbers
    IndexKey key = {};
};

enum class Returning { id, row };

class RowWriter {
public:
    RowWriter(Relation table, Relation index, AttrNumber id);

    // Whether one statement can insert both rows.
    bool can_follow(const WantedRow &first, const WantedRow &next) const;

    // Inserts the first row, and calls on_stored(its result) at once. That returns the next row for
    // the same statement, or null, as it must if is_single. The statement also ends, without a
    // call, if another writer got into the unique index first or a trigger dropped the row.
    template <typename OnStored>
    void insert(const WantedRow &first, bool is_single, Returning returning, OnStored on_stored) {
        const char *ending = returning == Returning::id ? return_id_ : return_row_;
        Insertion insertion(plans_.plan_for({first.given, is_single, ending}));
        const auto add = [&](const Row &row) {
            insertion.add_row([&](int number) {
                return NullableDatum{row.values[number - 1], row.nulls[number - 1]};
            });
        };
        add(first.row);
        with_spi([&] {
            insertion.run([&](TupleTableSlot *returned) {
                NullableDatum result{};
                result.value = slot_getattr(returned, 1, &result.isnull);
                if (const WantedRow *next = on_stored(result))
                    add(next->row);
            });
        });
    }

private:
    InsertPlans plans_;
    bool has_rules_;
    const char *return_row_;
    const char *return_id_ = nullptr;
};

} // namespace advisory_ingest::keyed_rows
