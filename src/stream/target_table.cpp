#include "stream/target_table.h"

#include "server/catalog.h"
#include "server/rights.h"
#include "server/row_security.h"
#include "server/scopes.h"

namespace advisory_ingest {

namespace {

bool have_same_equality(Oid left, Oid right) {
    return left == right ||
           (OidIsValid(left) && OidIsValid(right) && get_collation_isdeterministic(left) &&
            get_collation_isdeterministic(right));
}

bool has_default_equality(Relation index, size_t place, Oid type) {
    const Oid indexed = index->rd_opcintype[place];
    return get_opfamily_member(index->rd_opfamily[place], indexed, indexed,
                               BTEqualStrategyNumber) ==
           lookup_type_cache(type, TYPECACHE_EQ_OPR)->eq_opr;
}

// ON CONFLICT (columns) uses every such index on those columns.
bool can_be_inferred(Relation index) {
    return index->rd_index->indisunique && index->rd_index->indisvalid && is_plain_index(index);
}

// A conflict in such an index means that the table holds the key. Any other violation must stay an
// error, or the event would be lost with its key used up.
bool can_arbitrate(Relation index, std::span<const SettableColumn> key) {
    const FormData_pg_index &form = *index->rd_index;
    const std::span<const AttrNumber> columns(form.indkey.values, form.indnkeyatts);
    const auto holds = [&](const SettableColumn &column) {
        const size_t place = std::ranges::find(columns, column.number) - columns.begin();
        return place < columns.size() &&
               have_same_equality(index->rd_indcollation[place], column.collation) &&
               has_default_equality(index, place, column.conversion->base_type());
    };
    return form.indimmediate && !form.indisexclusion && std::ranges::all_of(key, holds);
}

// The narrowest, as it catches the most.
std::span<AttrNumber> find_arbiter(Relation table, std::span<const SettableColumn> key) {
    Vector<std::span<AttrNumber>> fit;
    Vector<std::span<AttrNumber>> unfit;
    for (const Oid id : oids(RelationGetIndexList(table))) {
        Relation index = index_open(id, AccessShareLock);
        const std::span<const AttrNumber> columns(index->rd_index->indkey.values,
                                                  index->rd_index->indnkeyatts);
        if (can_be_inferred(index))
            (can_arbitrate(index, key) ? fit : unfit).push_back(copy_of(columns));
        index_close(index, AccessShareLock);
    }

    std::span<AttrNumber> best;
    for (const std::span<AttrNumber> columns : fit) {
        const auto is_twin = [&](std::span<AttrNumber> other) {
            return std::ranges::is_permutation(columns, other);
        };
        if (std::ranges::none_of(unfit, is_twin) && (best.empty() || columns.size() < best.size()))
            best = columns;
    }
    return best;
}

// Reads a row of RETURNING into key. False if a trigger has made a part of it null.
bool read_returned_key(TupleTableSlot *row, KeyShape shape, std::span<Datum> key) {
    slot_getallattrs(row);
    for (size_t i = 0; i < key.size(); i++) {
        if (row->tts_isnull[i])
            return false;
        key[i] = shape.columns[i].untoasted(row->tts_values[i]);
    }
    return true;
}

} // namespace

Target::Target(const LedgerDefinition &stream, const Dependencies &dependencies)
    : dependencies_(dependencies), table_(stream.target), schema_(get_rel_namespace(table_)),
      has_payload_(stream["payload"] != nullptr) {
    const std::optional<Names> others = stream.names("columns"); // by default all
    const Vector<FieldPath> paths = parse_fields(stream["fields"]);
    Relation table = table_open(table_, NoLock);
    for (const char *name : stream.names("key").value_or(Names()))
        add_column(table, name);
    key_width_ = columns_.size();
    if (has_payload_)
        add_column(table, stream["payload"]);

    for (const auto *attribute : live_columns(RelationGetDescr(table))) {
        const std::string_view name = NameStr(attribute->attname);
        if (attribute->attgenerated == '\0' &&
            attribute->attidentity != ATTRIBUTE_IDENTITY_ALWAYS &&
            !contains(columns_, attribute->attnum, &SettableColumn::number) &&
            (!others || contains(*others, name) || contains(paths, name, &FieldPath::column)))
            add_column(table, name.data());
    }
    arbiter_ = find_arbiter(table, key());
    has_rules_ = table->rd_rules != nullptr;
    row_reader_ = create<RowReader>(table, columns(),
                                    RowReader::Options{key_width_, has_payload_, paths,
                                                       stream.is_set_to("on_unknown", "ignore")});
    table_close(table, NoLock);

    const auto name_of = [&](AttrNumber column) {
        return quote_identifier(get_attname(table_, column, false));
    };
    if (!arbiter_.empty())
        skip_conflicts_ =
            psprintf(" ON CONFLICT (%s) DO NOTHING RETURNING %s", comma_list(arbiter_, name_of),
                     comma_list(mapped(key(), &SettableColumn::number), name_of));

    // The base type makes the statement check a domain, also against nulls.
    const auto inputs = mapped(columns_, [](const SettableColumn &column) {
        return InsertPlans::Column{column.name, column.conversion->base_type()};
    });
    plans_ = create<InsertPlans>(table_, inputs);
}

void Target::add_column(Relation table, const char *name) {
    const auto number = static_cast<AttrNumber>(SPI_fnumber(RelationGetDescr(table), name));
    if (number <= 0)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("column \"%s\" of table \"%s\" does not exist", name,
                       RelationGetRelationName(table)),
                errdetail("A stream into that table needs it."));
    columns_.push_back(SettableColumn::of(table, number));
}

bool Target::has_row_trigger(int16 timing) const {
    for (const Oid table : table_and_partitions(table_, NoLock))
        if (class_field(table, &FormData_pg_class::relhastriggers) == true)
            for (const FormData_pg_trigger &trigger : triggers_of(table).all())
                if (TRIGGER_TYPE_MATCHES(trigger.tgtype, TRIGGER_TYPE_ROW, timing,
                                         TRIGGER_TYPE_INSERT))
                    return true;
    return false;
}

// DROP INDEX CONCURRENTLY takes an index from ON CONFLICT without waiting for the calls under way.
// It is enforced until they end.
bool Target::has_arbiter_now() const {
    if (arbiter_.empty())
        return false;
    AcceptInvalidationMessages();
    if (!dependencies_.is_stale())
        return true;
    Relation table = table_open(table_, NoLock);
    const bool is_same = std::ranges::is_permutation(arbiter_, find_arbiter(table, key()));
    table_close(table, NoLock);
    return is_same;
}

Insertion Target::gather(const InsertForm &form, const Rows &rows,
                         std::span<const uint32> chosen) const {
    // One statement cannot say DEFAULT for some of its rows only, so those are worked out here.
    const auto defaults = allocate_zeroed<std::optional<Expression>>(columns_.size());
    const auto default_for = [&](int column) {
        std::optional<Expression> &expression = defaults[column];
        if (!expression) {
            Relation table = table_open(table_, NoLock);
            Node *tree = build_column_default(table, columns_[column].number);
            expression.emplace(
                tree != nullptr ? tree : reinterpret_cast<Node *>(makeBoolConst(false, true)));
            table_close(table, NoLock);
        }
        return expression->evaluate();
    };

    const InsertPlan plan = plans_->plan_for(form);
    const bool is_mostly_defaults = plan.columns.size() * chosen.size() > 4 * rows.cells.size();
    Insertion insertion(plan, is_mostly_defaults ? work_mem : MAX_KILOBYTES);
    const std::span<const Cell *> sent = allocate_zeroed<const Cell *>(columns_.size());
    for (const uint32 row : chosen) {
        CHECK_FOR_INTERRUPTS();
        for (const Cell &cell : rows[row])
            sent[cell.column] = &cell;
        insertion.add_row([&](int column) {
            const Cell *cell = std::exchange(sent[column], nullptr);
            return cell != nullptr ? NullableDatum{cell->value, cell->is_null}
                                   : default_for(column);
        });
    }
    return insertion;
}

Bitmapset *Target::columns_sent(const Rows &rows, std::span<const uint32> chosen) const {
    const std::span<bool> is_sent = allocate_zeroed<bool>(columns_.size());
    for (const uint32 row : chosen)
        for (const Cell &cell : rows[row])
            is_sent[cell.column] = true;
    Bitmapset *columns = nullptr;
    for (size_t column = 0; column < is_sent.size(); column++)
        if (is_sent[column])
            columns = bms_add_member(columns, static_cast<int>(column));
    return columns;
}

std::span<bool> Target::insert(const Rows &rows, PendingKeys &keys, Progress *progress) const {
    const std::span<const uint32> chosen = keys.chosen();
    // A rule's queries read the rows in their own way.
    const bool has_progress = progress != nullptr && !has_rules_ && !plans_->is_remote();
    const Bitmapset *columns = columns_sent(rows, chosen);
    const std::span<bool> inserted = allocate<bool>(chosen.size());
    const auto attempt = [&](bool skips_conflicts) {
        std::ranges::fill(inserted, !skips_conflicts);
        const std::span<Datum> key = allocate<Datum>(key_width_);
        size_t returned = 0;
        // One server returns them in order, with gaps for conflicts, and Citus shard by shard.
        const auto note_returned = [&](TupleTableSlot *row) {
            if (read_returned_key(row, keys.shape(), key))
                if (const std::optional<size_t> place = keys.find(key))
                    inserted[*place] = true;
            returned++;
        };
        const InsertForm form{columns, chosen.size() == 1 && !has_progress && !plans_->is_remote(),
                              skips_conflicts ? skip_conflicts_ : "", has_progress};
        with_spi([&] { gather(form, rows, chosen).run(note_returned, progress); });

        if (returned == chosen.size())
            std::ranges::fill(inserted, true);
        else if (std::cmp_less(std::ranges::count(inserted, true), returned))
            ereport(ERROR, errcode(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION),
                    errmsg("a trigger changed the key of a row that a stream inserted"));
        return true;
    };
    const auto attempt_unless = [&](int expected, bool skips_conflicts) {
        return in_subtransaction([&](int sqlstate) { return sqlstate == expected; },
                                 [&] { return attempt(skips_conflicts); });
    };

    // ON CONFLICT reads the arbiter. A role that may only insert gets a plain INSERT, and with it
    // an error if a forgotten key comes back, which is better than an error for every key.
    //
    // Under row security, ON CONFLICT refuses every row that its writer could not read back. So
    // there it is only the second resort.
    const bool may_skip = has_arbiter_now() && may_select(table_, arbiter_);
    if (!may_skip || !policies_apply(table_))
        attempt(may_skip);
    else if (ErrorData *conflict = attempt_unless(ERRCODE_UNIQUE_VIOLATION, false)) {
        const Progress at_conflict = progress != nullptr ? *progress : Progress{};
        if (attempt_unless(ERRCODE_INSUFFICIENT_PRIVILEGE, true) == nullptr)
            return inserted;
        if (progress != nullptr)
            *progress = at_conflict;
        ReThrowError(conflict);
    }
    return inserted;
}

} // namespace advisory_ingest
