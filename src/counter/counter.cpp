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

[[noreturn]] void raise_unusable(const char *name, const char *reason) {
    LedgerName{kind, name}.raise_unusable(reason);
}

bool has_shard_columns(Relation table, const KeyColumn &product) {
    TupleDesc columns = RelationGetDescr(table);
    return table->rd_rel->relkind == RELKIND_RELATION && RelationIsPermanent(table) &&
           table->rd_tableam == GetHeapamTableAmRoutine() && columns->natts == 3 &&
           !TupleDescAttr(columns, 0)->attisdropped &&
           getBaseType(TupleDescAttr(columns, 0)->atttypid) == getBaseType(product.type) &&
           TupleDescAttr(columns, 0)->attcollation == product.collation &&
           TupleDescAttr(columns, 1)->atttypid == INT4OID &&
           TupleDescAttr(columns, 2)->atttypid == INT8OID;
}

[[noreturn]] void raise_wrong_log(const char *name) {
    raise_unusable(name, "Its key log must have the columns that it was made with.");
}

[[noreturn]] void raise_wrong_indexes(const char *name) {
    raise_unusable(name, "Its table of shards must have its primary key and no other index. Is a "
                         "restore still running?");
}

// Rows are written directly, so the table must be just what create_counter made.
void check_shard_table(const char *name, Relation table, Relation log, const KeyColumn &product) {
    if (table->rd_rel->relowner != log->rd_rel->relowner)
        raise_unusable(name, "Its key log and its table of shards must have the same owner.");
    if (!has_shard_columns(table, product))
        raise_unusable(name, "Its table of shards must be logged, and have the columns that it was "
                             "made with.");
    if (table->rd_rel->relrowsecurity)
        raise_unusable(name, "Its table of shards must not have row security, as no policy would "
                             "be applied.");
    if (find_inheritance_children(RelationGetRelid(table), NoLock) != NIL)
        raise_unusable(name, "Its table of shards must have no inheritance children.");
    List *indexes = RelationGetIndexList(table);
    // The next look at a catalog can clear this field.
    if (!OidIsValid(table->rd_pkindex))
        raise_wrong_indexes(name);
    for (const Oid index : oids(indexes))
        index_close(open_shard_index(name, index, AccessShareLock), AccessShareLock);
}

// A primary key that is out of order hides rows, and a hidden gate hands out units again.
void check_collations(const char *name, Oid table, const KeyColumn &product) {
    for (const Oid collation : KeyShape{{&product, 1}}.collations())
        if (is_outdated(collation))
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("counter \"%s\" cannot be used", name),
                    errdetail("The collation of its products has a new version."),
                    errhint("Run REINDEX TABLE %s, rebuild the other indexes that use the "
                            "collation, and run %s.",
                            qualified_name(table),
                            collation == DEFAULT_COLLATION_OID
                                ? psprintf("ALTER DATABASE %s REFRESH COLLATION VERSION",
                                           quote_identifier(get_database_name(MyDatabaseId)))
                                : psprintf("ALTER COLLATION %s REFRESH VERSION",
                                           generate_collation_name(collation))));
}

// They run as the owner, under a fixed search_path.
ShardStatements prepare_statements(Oid table, Oid product_type) {
    const char *name = qualified_name(table);
    const char *value = quote_identifier(get_attname(table, 3, false));
    return {
        Statement::make(psprintf("INSERT INTO %s VALUES ($1, 0, $2) ON CONFLICT DO NOTHING", name),
                        {product_type, INT8OID}),
        Statement::make(psprintf("INSERT INTO %s VALUES ($1, $2, $3) RETURNING ctid", name),
                        {product_type, INT4OID, INT8OID}),
        Statement::make(
            psprintf("UPDATE %s SET %s = $2 WHERE ctid = $1 RETURNING ctid", name, value),
            {TIDOID, INT8OID}),
        Statement::make(psprintf("DELETE FROM %s WHERE ctid = $1 RETURNING ctid", name), {TIDOID})};
}

// The primary key has the type's default ordering.
FmgrInfo *comparison(const TypeCacheEntry &type, int16 strategy) {
    auto *function = create<FmgrInfo>();
    fmgr_info(get_opcode(get_opfamily_member(type.btree_opf, type.btree_opintype,
                                             type.btree_opintype, strategy)),
              function);
    return function;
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
    Relation table = table_open(table_id, NoLock);
    const KeyShape shape = shape_of_log(log);
    const std::span<const ColumnType> types = key_types_of_log(log);
    if (types.size() != (bounded ? 3 : 2) || (bounded && types[2].type != CHAROID))
        raise_wrong_log(name);
    const KeyColumn &product = shape.columns[0];
    check_shard_table(name, table, log, product);
    check_collations(name, table_id, product);
    const Oid owner = table->rd_rel->relowner;
    table_close(table, NoLock);
    table_close(log, NoLock);

    const Oid product_type = getBaseType(product.type);
    TypeCacheEntry &ordering =
        *lookup_type_cache(product_type, TYPECACHE_BTREE_OPFAMILY | TYPECACHE_CMP_PROC_FINFO);
    return create<Counter>(
        Subject{kind, name, log_id}, table_id, owner, shards, bounded,
        initial.isnull ? 0 : DatumGetInt64(initial.value), Retention::of(definition), types,
        product, create<KeyReader>(types.subspan(0, 1)), create<KeyReader>(types.subspan(1, 1)),
        &ordering.cmp_proc_finfo, comparison(ordering, BTEqualStrategyNumber),
        comparison(ordering, BTGreaterStrategyNumber), prepare_statements(table_id, product_type),
        MyProcPid % shards);
}

} // namespace

Relation open_shard_index(const char *counter, Oid index_id, LOCKMODE mode) {
    Relation index = index_open(index_id, mode);
    const FormData_pg_index &form = *index->rd_index;
    if (form.indnatts != 2 || !form.indisunique || form.indkey.values[0] != 1 ||
        form.indkey.values[1] != 2 || !is_plain_index(index))
        raise_wrong_indexes(counter);
    return index;
}

void require_unaltered_writes(const char *counter, Relation table) {
    const TriggerDesc *triggers = table->trigdesc;
    if (table->rd_rules != nullptr || (triggers != nullptr && (triggers->trig_insert_before_row ||
                                                               triggers->trig_update_before_row ||
                                                               triggers->trig_delete_before_row)))
        raise_unusable(counter, "Its table of shards must have no rule and no BEFORE row trigger, "
                                "which could change a total.");
}

const Counter &Counter::named(Datum name) {
    require_coordinator();
    return cached_by_name<Counter>(kind, name, load);
}

void Counter::require_read_right() const {
    if (pg_class_aclcheck(shard_table, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
        raise_permission_denied(subject);
}

void Counter::require_bounded() const {
    if (!bounded)
        ereport(
            ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("counter \"%s\" is not bounded", subject.name),
            errhint("Takes and releases need a counter that was created with bounded => true."));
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
