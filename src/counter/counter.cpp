#include "counter/counter.h"

#include "keys/collation.h"
#include "ledger/key_log.h"
#include "server/catalog.h"
#include "server/neighbours.h"

namespace advisory_ingest {

namespace {

constexpr const char *kind = "counter";
// What is sure to fit in a B-tree entry.
constexpr size_t max_product_bytes = 2600;

[[noreturn]] void raise_wrong_log(const char *name) {
    LedgerName{kind, name}.raise_unusable(
        "Its key log must have the columns that it was made with.");
}

[[noreturn]] void raise_wrong_table(const Counter &counter, const CounterTable &table,
                                    const char *requirement) {
    LedgerName{kind, counter.subject.name}.raise_unusable(
        psprintf("Its table of %s must %s", table.contents, requirement));
}

constexpr const char *have_one_index =
    "have its primary key and no other index. Is a restore still running?";

bool has_its_columns(Relation relation, const CounterTable &table, const KeyColumn &product) {
    TupleDesc columns = RelationGetDescr(relation);
    if (relation->rd_rel->relkind != RELKIND_RELATION || !RelationIsPermanent(relation) ||
        relation->rd_tableam != GetHeapamTableAmRoutine() ||
        std::cmp_not_equal(columns->natts, table.types.size()))
        return false;
    for (int i = 0; i < columns->natts; i++)
        if (TupleDescAttr(columns, i)->attisdropped ||
            getBaseType(TupleDescAttr(columns, i)->atttypid) != table.types[i])
            return false;
    return TupleDescAttr(columns, 0)->attcollation == product.collation;
}

// The caller has locked it.
void check_table(const Counter &counter, const CounterTable &table) {
    Relation relation = try_relation_open(table.id, NoLock);
    if (relation == nullptr || !has_its_columns(relation, table, counter.product))
        raise_wrong_table(counter, table, "be logged, and have the columns that it was made with.");
    require_own_rows(table.id, "a counter");
    if (relation->rd_rel->relowner != counter.owner)
        raise_wrong_table(counter, table, "have the same owner as its key log.");
    if (relation->rd_rel->relrowsecurity)
        raise_wrong_table(counter, table, "not have row security, as no policy would be applied.");
    if (find_inheritance_children(table.id, NoLock) != NIL)
        raise_wrong_table(counter, table, "have no inheritance children.");
    List *indexes = RelationGetIndexList(relation);
    // The next look at a catalog can clear this field.
    if (!OidIsValid(relation->rd_pkindex))
        raise_wrong_table(counter, table, have_one_index);
    for (const Oid index : oids(indexes))
        index_close(counter.open_index(table, index, AccessShareLock), AccessShareLock);
    relation_close(relation, NoLock);
}

// A primary key that is out of order hides rows, and a hidden gate hands out units again.
void check_collations(const Counter &counter) {
    for (const Oid collation : KeyShape{{&counter.product, 1}}.collations())
        if (is_outdated(collation))
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("counter \"%s\" cannot be used", counter.subject.name),
                    errdetail("The collation of its products has a new version."),
                    errhint("Run REINDEX TABLE %s%s, rebuild the other indexes that use the "
                            "collation, and run %s.",
                            qualified_name(counter.shard_table.id),
                            counter.bounded ? psprintf(" and REINDEX TABLE %s",
                                                       qualified_name(counter.hold_table.id))
                                            : "",
                            collation == DEFAULT_COLLATION_OID
                                ? psprintf("ALTER DATABASE %s REFRESH COLLATION VERSION",
                                           quote_identifier(get_database_name(MyDatabaseId)))
                                : psprintf("ALTER COLLATION %s REFRESH VERSION",
                                           generate_collation_name(collation))));
}

CounterTable describe_table(const char *contents, Oid id, int key_columns,
                            std::initializer_list<Oid> types) {
    const char *name = qualified_name(id);
    int number = 0;
    const char *parameters = comma_list(types, [&](Oid) { return psprintf("$%d", ++number); });
    return {
        contents,
        id,
        key_columns,
        copy_of(std::span(types)),
        Statement::make(psprintf("INSERT INTO %s VALUES (%s) RETURNING ctid", name, parameters),
                        types),
        Statement::make(psprintf("DELETE FROM %s WHERE ctid = $1 RETURNING ctid", name), {TIDOID})};
}

// The primary key has the type's default ordering.
FmgrInfo *comparison(const TypeCacheEntry &type, int16 strategy) {
    return look_up_function(get_opcode(
        get_opfamily_member(type.btree_opf, type.btree_opintype, type.btree_opintype, strategy)));
}

Counter *load(LedgerName wanted, Dependencies &dependencies) {
    const LedgerDefinition definition =
        LedgerDefinition::read_locked(wanted, dependencies, [&](const LedgerDefinition &found) {
            dependencies.add(found.shards, AccessShareLock);
            LockRelationOid(found.log, AccessShareLock);
            dependencies.add(found.log);
        });
    const char *name = wanted.name;
    const Oid table_id = definition.shards;
    const Oid log_id = definition.log;
    const bool bounded = DatumGetBool(definition.value("bounded", BOOLOID).value);
    const int32 shards =
        std::clamp(DatumGetInt32(definition.value("shards", INT4OID).value), 1, max_shards);
    const NullableDatum initial = definition.value("initial", INT8OID);

    Relation log = table_open(log_id, NoLock);
    const KeyShape shape = shape_of_log(log);
    const std::span<const ColumnType> types = key_types_of_log(log);
    if (types.size() != (bounded ? 3 : 2) || (bounded && types[2].type != CHAROID))
        raise_wrong_log(name);
    table_close(log, NoLock);

    const Oid product_type = getBaseType(shape.columns[0].type);
    TypeCacheEntry &ordering =
        *lookup_type_cache(product_type, TYPECACHE_BTREE_OPFAMILY | TYPECACHE_CMP_PROC_FINFO);
    Counter &counter = *create<Counter>();
    counter.subject = {kind, name, log_id};
    counter.owner = owner_of(log_id);
    counter.shards = shards;
    counter.bounded = bounded;
    counter.initial = initial.isnull ? 0 : DatumGetInt64(initial.value);
    counter.retention = Retention::of(definition);
    counter.key_types = types;
    counter.product = shape.columns[0];
    counter.request = shape.columns[1];
    counter.shard_table = describe_table("shards", table_id, 2, {product_type, INT4OID, INT8OID});
    if (bounded) {
        dependencies.add(definition.held);
        counter.hold_table = describe_table("holds", definition.held, 3,
                                            {product_type, TIMESTAMPTZOID, INT8OID,
                                             getBaseType(counter.request.type), INT8OID, INT8OID});
    }
    check_table(counter, counter.shard_table);
    check_collations(counter);

    counter.product_reader = create<KeyReader>(types.subspan(0, 1));
    counter.request_reader = create<KeyReader>(types.subspan(1, 1));
    counter.product_order = &ordering.cmp_proc_finfo;
    counter.product_equals = comparison(ordering, BTEqualStrategyNumber);
    counter.product_exceeds = comparison(ordering, BTGreaterStrategyNumber);
    const char *table = qualified_name(table_id);
    counter.insert_gate =
        Statement::make(psprintf("INSERT INTO %s VALUES ($1, 0, $2) ON CONFLICT DO NOTHING", table),
                        {product_type, INT8OID});
    counter.update_shard =
        Statement::make(psprintf("UPDATE %s SET %s = $2 WHERE ctid = $1 RETURNING ctid", table,
                                 quote_identifier(get_attname(table_id, 3, false))),
                        {TIDOID, INT8OID});
    counter.last_owned = MyProcPid % shards;
    counter.dependencies = &dependencies;
    return &counter;
}

} // namespace

Relation Counter::open_index(const CounterTable &table, Oid index_id, LOCKMODE mode) const {
    Relation index = index_open(index_id, mode);
    const FormData_pg_index &form = *index->rd_index;
    bool fits = form.indnatts == table.key_columns && form.indisunique && is_plain_index(index);
    for (int i = 0; fits && i < table.key_columns; i++)
        fits = form.indkey.values[i] == i + 1;
    if (!fits)
        raise_wrong_table(*this, table, have_one_index);
    return index;
}

void Counter::require_unaltered_writes(const CounterTable &table, Relation relation) const {
    const TriggerDesc *triggers = relation->trigdesc;
    if (relation->rd_rules != nullptr ||
        (triggers != nullptr &&
         (triggers->trig_insert_before_row || triggers->trig_update_before_row ||
          triggers->trig_delete_before_row)))
        raise_wrong_table(*this, table,
                          "have no rule and no BEFORE row trigger, which could change a total.");
}

const CounterTable &Counter::lock_holds(LOCKMODE mode) const {
    LockRelationOid(hold_table.id, mode);
    if (!are_holds_checked || dependencies->is_stale())
        check_table(*this, hold_table);
    are_holds_checked = true;
    return hold_table;
}

const Counter &Counter::named(Datum name) {
    require_coordinator();
    return cached_by_name<Counter>(kind, name, load);
}

const LedgerStorage &Counter::storage() const {
    const LedgerStorage &storage = LedgerStorage::cached_for(subject.relation);
    // The log was not locked until now, and our readers make values of the types that it had.
    if (!std::ranges::equal(storage.key_types, key_types, {}, &ColumnType::type, &ColumnType::type))
        raise_wrong_log(subject.name);
    return storage;
}

std::span<Datum> Counter::read_products(const Argument &products) const {
    const std::span<Datum> values = product_reader->read_all(products).values;
    for (size_t i = 0; i < values.size(); i++)
        if (const size_t bytes = product.bytes(values[i]).size(); bytes > max_product_bytes)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                    errmsg("%s is too long for a product: %zu bytes, maximum %zu",
                           products.position(i).describe(), bytes, max_product_bytes),
                    errhint("Use a digest of it, such as sha256(), as the product."));
    return values;
}

void Counter::raise_overflow(Datum of_product) const {
    ereport(ERROR, errcode(ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE),
            errmsg("total of counter \"%s\" is out of range for type bigint", subject.name),
            errdetail("The product is %s.", value_as_text(of_product, product.type)));
}

// Equal products are found by hash, so that only distinct ones pay for the collation's order.
std::span<Line> merge_lines(const Counter &counter, std::span<Line> lines) {
    if (lines.size() < 2)
        return lines;
    const std::span<uint32> slots = allocate_zeroed<uint32>(std::bit_ceil(lines.size() * 2));
    struct Sum {
        int128 value; // unlike a Total, it needs no more alignment than palloc gives
    };
    const std::span<Sum> sums = allocate<Sum>(lines.size());
    uint32 count = 0;
    for (const Line line : lines) {
        size_t at = counter.product.hash(line.product, MyStartTimestamp);
        for (;; at++) {
            CHECK_FOR_INTERRUPTS();
            at &= slots.size() - 1;
            if (slots[at] == 0 || counter.product.equal(lines[slots[at] - 1].product, line.product))
                break;
        }
        if (slots[at] == 0) {
            lines[count] = line;
            sums[count].value = 0;
            slots[at] = ++count;
        }
        sums[slots[at] - 1].value += line.amount;
    }

    const std::span<Line> merged = lines.first(count);
    for (size_t i = 0; i < count; i++) {
        if (!fits_bigint(sums[i].value))
            counter.raise_overflow(merged[i].product);
        merged[i].amount = static_cast<int64>(sums[i].value);
    }
    qsort_interruptible(
        merged.data(), count, sizeof(Line),
        [](const void *left, const void *right, void *order) {
            return static_cast<const Counter *>(order)->compare(
                static_cast<const Line *>(left)->product,
                static_cast<const Line *>(right)->product);
        },
        const_cast<Counter *>(&counter));
    return merged;
}

} // namespace advisory_ingest
