#include "stream/target_table.h"

#include "keys/hash_sort.h"
#include "server/catalog.h"
#include "server/rights.h"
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

// Finds the keys of RETURNING among those that were sent. They come in that order from one server,
// with gaps for conflicts, and shard by shard from Citus.
class SentKeys {
public:
    SentKeys(Keys keys, std::span<const uint32> chosen, KeyShape shape)
        : keys_(keys), chosen_(chosen), shape_(shape), returned_(allocate<Datum>(shape.width())) {}

    // Its place in chosen.
    std::optional<size_t> find(TupleTableSlot *row) {
        slot_getallattrs(row);
        for (size_t i = 0; i < returned_.size(); i++) {
            if (row->tts_isnull[i])
                return std::nullopt;
            returned_[i] = shape_.columns[i].untoasted(row->tts_values[i]);
        }
        if (next_ < chosen_.size() && is_at(next_))
            return next_++;
        for (const Place &place :
             std::ranges::equal_range(by_hash(), shape_.hash(returned_, 0), {}, &Place::hashed))
            if (is_at(place.index)) {
                next_ = place.index + 1;
                return place.index;
            }
        return std::nullopt;
    }

private:
    struct Place {
        uint64 hashed;
        size_t index;

        uint64 hash() const { return hashed; }
        bool operator<(const Place &other) const { return hashed < other.hashed; }
    };

    bool is_at(size_t index) const { return shape_.equal(returned_, keys_[chosen_[index]]); }

    std::span<const Place> by_hash() {
        if (places_.empty())
            in_context(context_, [&] {
                places_ = allocate<Place>(chosen_.size());
                for (size_t i = 0; i < chosen_.size(); i++) {
                    CHECK_FOR_INTERRUPTS();
                    places_[i] = {shape_.hash(keys_[chosen_[i]], 0), i};
                }
                sort_by_hash(places_, 64);
            });
        return places_;
    }

    Keys keys_;
    std::span<const uint32> chosen_;
    KeyShape shape_;
    std::span<Datum> returned_;
    std::span<Place> places_;
    size_t next_ = 0;
    MemoryContext context_ = CurrentMemoryContext;
};

} // namespace

Target::Target(const Settings &settings, const Dependencies &dependencies)
    : dependencies_(dependencies), table_(settings.table), schema_(get_rel_namespace(table_)),
      key_width_(settings.key.size()), has_payload_(settings.payload != nullptr) {
    Relation table = table_open(table_, NoLock);
    for (const char *name : settings.key)
        add_column(table, name);
    if (has_payload_)
        add_column(table, settings.payload);

    for (const auto *attribute : live_columns(RelationGetDescr(table))) {
        const std::string_view name = NameStr(attribute->attname);
        if (attribute->attgenerated == '\0' &&
            attribute->attidentity != ATTRIBUTE_IDENTITY_ALWAYS &&
            !contains(columns_, attribute->attnum, &SettableColumn::number) &&
            (!settings.others || contains(*settings.others, name) ||
             contains(settings.paths, name, &FieldPath::column)))
            add_column(table, name.data());
    }
    arbiter_ = find_arbiter(table, key());
    has_rules_ = table->rd_rules != nullptr;
    row_reader_ = create<RowReader>(
        table, columns(),
        RowReader::Options{key_width_, has_payload_, settings.paths, settings.ignores_unknown});
    table_close(table, NoLock);
    if (!arbiter_.empty())
        skip_conflicts_ = skip_conflicts_clause();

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

const char *Target::skip_conflicts_clause() const {
    const auto name_of = [&](AttrNumber column) {
        return quote_identifier(get_attname(table_, column, false));
    };
    return psprintf(" ON CONFLICT (%s) DO NOTHING RETURNING %s", comma_list(arbiter_, name_of),
                    comma_list(key(), [](const SettableColumn &column) {
                        return quote_identifier(column.name);
                    }));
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

std::span<bool> Target::insert(const Rows &rows, std::span<const uint32> chosen, Keys keys,
                               KeyShape shape, Progress *progress) const {
    // A rule's queries read the rows in their own way.
    const bool has_progress = progress != nullptr && !has_rules_ && !plans_->is_remote();
    const Bitmapset *columns = columns_sent(rows, chosen);
    const std::span<bool> inserted = allocate<bool>(chosen.size());
    const auto attempt = [&](bool skips_conflicts) {
        std::ranges::fill(inserted, !skips_conflicts);
        SentKeys sent(keys, chosen, shape);
        size_t returned = 0;
        const auto note_returned = [&](TupleTableSlot *row) {
            if (const std::optional<size_t> place = sent.find(row))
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
    if (!may_skip || check_enable_rls(table_, InvalidOid, true) != RLS_ENABLED)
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
