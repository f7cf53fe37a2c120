// Inserting rows into a user's table with the caller's rights, for any set of its columns.
#pragma once

#include "server/statement.h"

namespace advisory_ingest {

// The row that a statement is inserting, which tells whose fault an error is. None before the
// first, and after the last, while foreign keys are checked.
struct Progress {
    std::optional<size_t> row;
    size_t rows = 0;
};

// What decides the text of
//   INSERT INTO table AS target (columns) { VALUES ($1, ...) | SELECT * FROM input_rows } ending
struct InsertForm {
    const Bitmapset *columns;
    bool is_single;     // for exactly one row, which is quicker; a must if there are no columns
    const char *ending; // lasts as long as the plans
    bool has_progress = false; // not if it is single
};

struct InsertPlan {
    InsertForm form;
    std::span<const int> columns; // those of the form, in order
    TupleDesc input;
    Statement *statement;
    bool is_remote;
};

// The statements for one table. They last as long as the memory context in which this was made.
class InsertPlans {
public:
    struct Column {
        const char *name;
        Oid type; // of the values that will be given
    };
    // A form's columns are indexes into these.
    InsertPlans(Oid table, std::span<const Column> columns);

    // Whether other servers store the rows, as for a table of Citus. Then no form may have
    // progress, since their errors come late, nor be single: Citus commits one row on its worker
    // first, and uses two phases only for the rows of a query.
    bool is_remote() const { return is_remote_; }

    // The result may last only as long as the current memory context.
    InsertPlan plan_for(const InsertForm &form);

private:
    InsertPlan make_plan(const InsertForm &form) const;

    Oid table_;
    std::span<const Column> columns_;
    bool is_remote_;
    bool is_hypertable_;
    Vector<InsertPlan> plans_;
    MemoryContext context_ = CurrentMemoryContext;
};

// One run of a plan. Rows go in in the order of their adding.
class Insertion {
public:
    // As a rule the rows are in memory already, and spilling their copy to disk would only be slow.
    explicit Insertion(const InsertPlan &plan, int max_kilobytes = MAX_KILOBYTES);

    // value_of(column) gives a NullableDatum, whose data must last until the statement has run.
    template <typename ValueOf>
    void add_row(ValueOf value_of) {
        for (size_t i = 0; i < plan_.columns.size(); i++) {
            const NullableDatum field = value_of(plan_.columns[i]);
            values_[i] = field.value;
            nulls_[i] = field.isnull;
        }
        if (!plan_.form.is_single)
            store_row();
    }

    // Needs with_spi. Hands on_result(TupleTableSlot *) each row of RETURNING as soon as that row
    // is stored, and before the next is read. So unless the plan is single, on_result can add more
    // rows; the statement ends when it has read all that there are.
    template <typename OnResult>
    void run(OnResult on_result, Progress *progress = nullptr) {
        Receiver<OnResult> receiver(on_result);
        run_into(receiver, progress);
    }

private:
    void store_row();
    void run_into(DestReceiver &receiver, Progress *progress);

    InsertPlan plan_;
    std::span<Datum> values_;
    std::span<bool> nulls_;
    Tuplestorestate *rows_ = nullptr;
    MemoryContext context_ = CurrentMemoryContext;
};

} // namespace advisory_ingest
