#include "stream/key_scan.h"

#include "server/catalog.h"
#include "server/neighbours.h"
#include "server/table_scan.h"

namespace advisory_ingest {

namespace {

// Whether the heaps hold all the rows that a query would find. TimescaleDB keeps those of its
// compressed chunks elsewhere, and other extensions may do so with inheritance children.
bool are_plain_heaps(std::span<const Oid> tables) {
    const auto is_heap = [](Oid table) {
        return get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE ||
               class_field(table, &FormData_pg_class::relam) == HEAP_TABLE_AM_OID;
    };
    return (tables.size() == 1 || get_rel_relkind(tables[0]) == RELKIND_PARTITIONED_TABLE) &&
           std::ranges::all_of(tables, is_heap) && !is_citus_table(tables[0]) &&
           !is_hypertable(tables[0]);
}

void require_query_to_see_all_rows(Oid table) {
    if (is_hypertable(table))
        require_active_timescaledb(table);
    // The workers' transactions have this level too, and may have taken their snapshots.
    if (is_citus_table(table) && IsolationUsesXactSnapshot())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot learn the keys of Citus table \"%s\" at this isolation level",
                       get_rel_name(table)),
                errdetail("Rows that are newer than the workers' snapshots would be missed."),
                errhint("Use READ COMMITTED."));
}

class KeyScan {
public:
    KeyScan(const Stream &stream, FunctionRef<void(Key, int64)> consume)
        : stream_(stream), consume_(consume), shape_(stream.storage.shape),
          columns_(
              stream.target->columns().first(shape_.width() + (scan_has_digests(stream) ? 1 : 0))),
          numbers_(allocate<AttrNumber>(columns_.size())), key_(allocate<Datum>(shape_.width())) {}

    void read_heap(Oid id, Snapshot snapshot) {
        for (size_t i = 0; i < columns_.size(); i++)
            numbers_[i] = get_attnum(id, columns_[i].name);
        Relation table = table_open(id, NoLock);
        scan_rows(table, snapshot, [&](TupleTableSlot *row) {
            read_row(row);
            return false;
        });
        table_close(table, NoLock);
    }

    // As the table's owner, whose expressions the planner may evaluate.
    void run_query(Oid table) {
        require_query_to_see_all_rows(table);
        std::iota(numbers_.begin(), numbers_.end(), 1);
        const char *query = psprintf(
            "SELECT %s FROM %s",
            comma_list(columns_, [](const auto &column) { return quote_identifier(column.name); }),
            qualified_name(table));
        MemoryContext scratch = create_scratch_context();
        auto on_row = [&](TupleTableSlot *row) { in_scratch(scratch, [&] { read_row(row); }); };
        Receiver receiver(on_row);
        const auto run = [&] {
            set_locally("row_security", "off");
            // The consumer writes, which a parallel query forbids.
            set_locally("max_parallel_workers_per_gather", "0");
            SPIExecuteOptions options{};
            options.read_only = true;
            options.dest = &receiver;
            PushActiveSnapshot(GetLatestSnapshot());
            with_spi([&] { SPI_execute_extended(query, &options); });
            PopActiveSnapshot();
        };
        // A worker would hear of neither flag nor setting, and hide rows. This way it is an error.
        as_role(owner_of(table), run, is_citus_table(table) ? 0 : SECURITY_NOFORCE_RLS);
        MemoryContextDelete(scratch);
    }

private:
    // Passes over a key that could not be sent either.
    void read_row(TupleTableSlot *row) const {
        NullableDatum field{};
        for (size_t i = 0; i < key_.size(); i++) {
            field.value = slot_getattr(row, numbers_[i], &field.isnull);
            if (field.isnull)
                return;
            key_[i] = shape_.columns[i].untoasted(field.value);
        }
        if (shape_.size(key_) > max_key_bytes)
            return;
        if (columns_.size() == key_.size())
            return consume_(key_, 0);
        field.value = slot_getattr(row, numbers_.back(), &field.isnull);
        consume_(key_, stream_.digest_of_payload(field));
    }

    const Stream &stream_;
    FunctionRef<void(Key, int64)> consume_;
    KeyShape shape_;
    std::span<const SettableColumn> columns_;
    std::span<AttrNumber> numbers_;
    std::span<Datum> key_;
};

} // namespace

Vector<Oid> lock_tables_to_scan(Oid root, LOCKMODE mode) {
    // A writer takes that lock on a hypertable to add a chunk.
    LockRelationOid(root, mode == ShareUpdateExclusiveLock && is_hypertable(root) ? AccessShareLock
                                                                                  : mode);
    const Vector<Oid> tables = oids(find_all_inheritors(root, mode, nullptr));
    for (const Oid table : tables)
        if (get_rel_relkind(table) == RELKIND_FOREIGN_TABLE)
            ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                    errmsg("cannot learn the keys of foreign table \"%s\"", get_rel_name(table)));
    return tables;
}

bool may_have_rows(std::span<const Oid> tables) {
    const auto has_pages = [](Oid id) {
        Relation table = table_open(id, NoLock);
        const bool has_any =
            table->rd_rel->relkind == RELKIND_RELATION && RelationGetNumberOfBlocks(table) > 0;
        table_close(table, NoLock);
        return has_any;
    };
    return !are_plain_heaps(tables) || std::ranges::any_of(tables, has_pages);
}

// A column that was given another type would need its owner's cast.
bool scan_has_digests(const Stream &stream) {
    const SettableColumn *payload = stream.target->payload();
    const Oid type = payload != nullptr ? payload->conversion->base_type() : InvalidOid;
    return stream.compares_payloads && (type == JSONBOID || type == JSONOID);
}

void scan_keys(const Stream &stream, std::span<const Oid> tables,
               FunctionRef<void(Key, int64)> consume) {
    KeyScan scan(stream, consume);
    if (!are_plain_heaps(tables))
        return scan.run_query(tables[0]);
    // One snapshot for all, since a row can move between partitions meanwhile.
    Snapshot latest = RegisterSnapshot(GetLatestSnapshot());
    for (const Oid table : tables)
        if (get_rel_relkind(table) == RELKIND_RELATION)
            scan.read_heap(table, latest);
    UnregisterSnapshot(latest);
}

} // namespace advisory_ingest
