#include "stream/target_table.h"

#include "server/list.h"
#include "server/scopes.h"

namespace advisory_ingest {

namespace {

bool have_same_equality(Oid left, Oid right) {
    return left == right ||
           (OidIsValid(left) && OidIsValid(right) && get_collation_isdeterministic(left) &&
            get_collation_isdeterministic(right));
}

// ON CONFLICT (columns) uses every such index on those columns.
bool can_be_inferred(Relation index) {
    return index->rd_index->indisunique && index->rd_index->indisvalid &&
           RelationGetIndexPredicate(index) == NIL && RelationGetIndexExpressions(index) == NIL;
}

// A conflict in such an index means that the table holds the key. Any other violation must stay an
// error, or the event would be lost with its key used up.
bool can_arbitrate(Relation index, std::span<const TargetColumn> key) {
    const FormData_pg_index &form = *index->rd_index;
    const std::span<const AttrNumber> columns(form.indkey.values, form.indnkeyatts);
    const auto holds = [&](const TargetColumn &column) {
        const auto place = std::ranges::find(columns, column.number);
        return place != columns.end() &&
               have_same_equality(index->rd_indcollation[place - columns.begin()],
                                  column.collation);
    };
    return form.indimmediate && !form.indisexclusion && std::ranges::all_of(key, holds);
}

// The narrowest, as it catches the most.
std::span<AttrNumber> find_arbiter(Relation table, std::span<const TargetColumn> key) {
    Vector<std::span<AttrNumber>> fit;
    Vector<std::span<AttrNumber>> unfit;
    for (const ListCell &cell : cells(RelationGetIndexList(table))) {
        Relation index = index_open(cell.oid_value, AccessShareLock);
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

template <typename Items, typename Spell>
char *comma_list(const Items &items, Spell spell) {
    StringInfoData list;
    initStringInfo(&list);
    for (const auto &item : items)
        appendStringInfo(&list, "%s%s", list.len > 0 ? ", " : "", spell(item));
    return list.data;
}

std::span<const int> members_of(const Bitmapset *set) {
    Vector<int> members;
    for (int member = -1; (member = bms_next_member(set, member)) >= 0;)
        members.push_back(member);
    return members;
}

// Spares a batch of large payloads a copy of itself. The value must outlast the statement.
Datum by_reference_if_large(Datum value) {
    const varatt_indirect reference{reinterpret_cast<varlena *>(DatumGetPointer(value))};
    if (VARSIZE_ANY(reference.pointer) <= TOAST_TUPLE_THRESHOLD)
        return value;
    auto *pointer = static_cast<varlena *>(palloc(INDIRECT_POINTER_SIZE));
    SET_VARTAG_EXTERNAL(pointer, VARTAG_INDIRECT);
    memcpy(VARDATA_EXTERNAL(pointer), &reference, sizeof reference);
    return PointerGetDatum(pointer);
}

// Of the keys, finds those that the last statement returned, which it did in the same order.
void match_returned_keys(std::span<const uint32> chosen, Keys keys, KeyShape shape,
                         std::span<bool> found) {
    const std::span<Datum> returned = allocate<Datum>(shape.width());
    const auto is_returned_as = [&](uint64 row, Key key) {
        for (size_t i = 0; i < returned.size(); i++) {
            const std::optional<Datum> part = result_field(row, static_cast<int>(i));
            if (!part)
                return false;
            returned[i] = shape.columns[i].untoasted(*part);
        }
        return shape.equal(returned, key);
    };

    uint64 row = 0;
    for (size_t i = 0; i < chosen.size(); i++) {
        CHECK_FOR_INTERRUPTS();
        found[i] = row < SPI_processed && is_returned_as(row, keys[chosen[i]]);
        row += found[i] ? 1 : 0;
    }
    if (row < SPI_processed)
        ereport(ERROR, errcode(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION),
                errmsg("a trigger changed the key of a row that a stream inserted"));
}

} // namespace

Target::Target(const Settings &settings)
    : table_(settings.table), key_width_(settings.key.size()),
      has_payload_(settings.payload != nullptr) {
    Relation table = table_open(table_, NoLock);
    for (const char *name : settings.key)
        add_column(table, name);
    if (has_payload_)
        add_column(table, settings.payload);

    TupleDesc description = RelationGetDescr(table);
    for (int i = 0; i < description->natts; i++) {
        const auto *attribute = TupleDescAttr(description, i);
        const std::string_view name = NameStr(attribute->attname);
        if (!attribute->attisdropped && attribute->attgenerated == '\0' &&
            attribute->attidentity != ATTRIBUTE_IDENTITY_ALWAYS &&
            std::ranges::find(columns_, attribute->attnum, &TargetColumn::number) ==
                columns_.end() &&
            (!settings.others ||
             std::ranges::find(*settings.others, name) != settings.others->end()))
            add_column(table, name.data());
    }
    arbiter_ = find_arbiter(table, key());
    table_close(table, NoLock);
}

void Target::add_column(Relation table, const char *name) {
    const AttrNumber number = get_attnum(table_, name);
    if (number <= 0)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("column \"%s\" of table \"%s\" does not exist", name,
                       RelationGetRelationName(table)),
                errdetail("A stream into that table needs it."));
    const auto *attribute = TupleDescAttr(RelationGetDescr(table), number - 1);
    const ColumnType type{attribute->atttypid, attribute->atttypmod};
    columns_.push_back({pstrdup(name), number, type, attribute->attcollation,
                        attribute->attlen == -1,
                        create<Conversion>(type, Conversion::Purpose::value)});
}

// ON CONFLICT needs that. A role that may only insert gets a plain INSERT, and with it the error of
// a plain INSERT if a forgotten key comes back, which is better than an error for every key.
bool Target::caller_may_read_arbiter() const {
    const auto may_read = [&](AttrNumber column) {
        return pg_attribute_aclcheck(table_, column, GetUserId(), ACL_SELECT) == ACLCHECK_OK;
    };
    return pg_class_aclcheck(table_, GetUserId(), ACL_SELECT) == ACLCHECK_OK ||
           std::ranges::all_of(arbiter_, may_read);
}

//   INSERT INTO table (columns) { VALUES ($1, ...) | SELECT * FROM stream_input }
//   [ ON CONFLICT (arbiter) DO NOTHING RETURNING key ]
Target::Prepared Target::prepare(const Form &form) const {
    const std::span<const int> used = members_of(form.columns);
    TupleDesc input = CreateTemplateTupleDesc(static_cast<int>(used.size()));
    Vector<Oid> parameters;
    for (AttrNumber number = 1; number <= input->natts; number++) {
        // The base type makes the statement check a domain, also against nulls.
        const TargetColumn &column = columns_[used[number - 1]];
        TupleDescInitEntry(input, number, column.name, column.conversion->base_type(), -1, 0);
        if (form.is_single)
            parameters.push_back(column.conversion->base_type());
    }

    int parameter = 0;
    const char *sql = psprintf(
        "INSERT INTO %s (%s) %s", qualified_name(table_),
        comma_list(used, [&](int column) { return quote_identifier(columns_[column].name); }),
        form.is_single
            ? psprintf("VALUES (%s)",
                       comma_list(used, [&](int) { return psprintf("$%d", ++parameter); }))
            : "SELECT * FROM stream_input");
    if (form.skips_conflicts)
        sql = psprintf("%s ON CONFLICT (%s) DO NOTHING RETURNING %s", sql,
                       comma_list(arbiter_,
                                  [&](AttrNumber column) {
                                      return quote_identifier(get_attname(table_, column, false));
                                  }),
                       comma_list(key(), [](const TargetColumn &column) {
                           return quote_identifier(column.name);
                       }));
    return {{bms_copy(form.columns), form.is_single, form.skips_conflicts},
            input,
            Statement::make(sql, parameters)};
}

Target::Prepared Target::prepared_for(const Form &form) {
    for (const Prepared &prepared : prepared_)
        if (prepared.form.is_single == form.is_single &&
            prepared.form.skips_conflicts == form.skips_conflicts &&
            bms_equal(prepared.form.columns, form.columns))
            return prepared;

    // Optional fields can come in any combination.
    constexpr size_t max_kept = 64;
    if (prepared_.size() == max_kept)
        return prepare(form);
    in_context(context_, [&] { prepared_.push_back(prepare(form)); });
    return prepared_.back();
}

uint64 Target::run(const Prepared &prepared, Rows rows, std::span<const uint32> chosen) const {
    const std::span<const int> used = members_of(prepared.form.columns);
    const std::span<Datum> values = allocate<Datum>(used.size());
    const std::span<bool> nulls = allocate<bool>(used.size());

    // One statement cannot say DEFAULT for some of its rows only, so those are worked out here.
    const std::span<std::optional<Expression>> defaults =
        allocate_zeroed<std::optional<Expression>>(used.size());
    const auto default_for = [&](size_t i) {
        if (!defaults[i]) {
            Relation table = table_open(table_, NoLock);
            Node *tree = build_column_default(table, columns_[used[i]].number);
            defaults[i].emplace(
                tree != nullptr ? tree : reinterpret_cast<Node *>(makeBoolConst(false, true)));
            table_close(table, NoLock);
        }
        return defaults[i]->evaluate();
    };
    const auto load_row = [&](uint32 row) {
        for (size_t i = 0; i < used.size(); i++) {
            const Cell &cell = rows[row][used[i]];
            const NullableDatum datum =
                cell.kind == Cell::Kind::absent
                    ? default_for(i)
                    : NullableDatum{cell.value, cell.kind == Cell::Kind::null};
            values[i] = datum.value;
            nulls[i] = datum.isnull;
        }
    };

    if (prepared.form.is_single) {
        load_row(chosen[0]);
        return prepared.statement->run(values, {.nulls = nulls});
    }

    // The batch is in memory already; spilling its copy to disk would only be slow.
    Tuplestorestate *store = tuplestore_begin_heap(false, false, MAX_KILOBYTES);
    for (const uint32 row : chosen) {
        CHECK_FOR_INTERRUPTS();
        load_row(row);
        for (size_t i = 0; i < used.size(); i++)
            if (rows[row][used[i]].kind == Cell::Kind::value && columns_[used[i]].is_varlena)
                values[i] = by_reference_if_large(values[i]);
        tuplestore_putvalues(store, prepared.input, values.data(), nulls.data());
    }
    EphemeralNamedRelationData input{{pstrdup("stream_input"), InvalidOid, prepared.input,
                                      ENR_NAMED_TUPLESTORE, static_cast<double>(chosen.size())},
                                     store};
    MemoryContext context = CurrentMemoryContext;
    SPI_register_relation(&input);
    MemoryContextSwitchTo(context);
    const uint64 inserted = prepared.statement->run({});
    tuplestore_end(store);
    return inserted;
}

std::span<bool> Target::insert(Rows rows, std::span<const uint32> chosen, Keys keys,
                               KeyShape shape) {
    Form form{nullptr, chosen.size() == 1, false};
    for (size_t column = 0; column < rows.width; column++)
        if (std::ranges::any_of(
                chosen, [&](uint32 row) { return rows[row][column].kind != Cell::Kind::absent; }))
            form.columns = bms_add_member(form.columns, static_cast<int>(column));

    const std::span<bool> inserted = allocate<bool>(chosen.size());
    std::ranges::fill(inserted, true);
    const auto attempt = [&](bool skips_conflicts) {
        form.skips_conflicts = skips_conflicts;
        with_spi([&] {
            if (run(prepared_for(form), rows, chosen) < chosen.size() && skips_conflicts)
                match_returned_keys(chosen, keys, shape, inserted);
        });
        return true;
    };
    const auto attempt_unless = [&](int expected, bool skips_conflicts) {
        return in_subtransaction([&](int sqlstate) { return sqlstate == expected; },
                                 [&] { return attempt(skips_conflicts); });
    };

    // Under row security, ON CONFLICT refuses every row that its writer could not read back. So
    // there it is only the second resort.
    const bool may_skip = !arbiter_.empty() && caller_may_read_arbiter();
    if (!may_skip || check_enable_rls(table_, InvalidOid, true) != RLS_ENABLED)
        attempt(may_skip);
    else if (ErrorData *conflict = attempt_unless(ERRCODE_UNIQUE_VIOLATION, false))
        if (attempt_unless(ERRCODE_INSUFFICIENT_PRIVILEGE, true) != nullptr)
            ReThrowError(conflict);
    return inserted;
}

} // namespace advisory_ingest
