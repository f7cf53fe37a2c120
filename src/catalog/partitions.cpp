#include "catalog/partitions.h"

#include "catalog/indexes.h"
#include "keys/keys.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

bool is_heap(Oid access_method) {
    const auto handler = catalog_field(AMOID, access_method, &FormData_pg_am::amhandler);
    return handler && GetTableAmRoutine(*handler) == GetHeapamTableAmRoutine();
}

bool is_in_use(Oid table) {
    Relation relation = RelationIdGetRelation(table);
    const bool in_use = relation->rd_refcnt > 1;
    RelationClose(relation);
    return in_use;
}

// One reading of the catalogs.
struct Reader {
    const PartitionList &old;
    std::optional<std::span<const Oid>> changed; // in order; none if anything may have
    Snapshot snapshot;
    PartitionList list{};

    void read(Oid table) {
        list.index = valid_copy_of(table, old.index, snapshot);
        if (!OidIsValid(list.index))
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("the index on the key of table \"%s\" is missing or not valid",
                           get_rel_name(table)));
        list.index_name = class_row(list.index).relname;
        list.index_version = with_index(table, list.index).version;
        list.guard = guard_on(table, NameStr(list.index_name));
        if (list.index_version != old.index_version || !list.guard != !old.guard ||
            (list.guard && old.guard && strcmp(list.guard->trigger, old.guard->trigger) != 0))
            changed.reset();

        add(table, list.index, false);
        std::ranges::sort(list.partitions, {}, &Partition::table);
        for (const Partition &partition : list.partitions)
            if (TransactionIdIsValid(partition.builder))
                list.builders.push_back(partition.builder);
        const bool is_same = list.index == old.index &&
                             std::ranges::equal(list.partitions, old.partitions) &&
                             std::ranges::equal(list.parents, old.parents);
        list.number = is_same ? old.number : old.number + 1;
    }

    FormData_pg_class class_row(Oid relation) const {
        FormData_pg_class found{};
        CatalogRows<FormData_pg_class>{RelationRelationId, ClassOidIndexId, Anum_pg_class_oid,
                                       relation, snapshot}
            .for_each([&](const auto &row, HeapTuple) { found = row; });
        return found;
    }

    // Its version changes when the index is replaced or rebuilt, or has been invalid.
    Partition with_index(Oid table, Oid index) const {
        Partition partition{table, index};
        index_row(index, snapshot).for_each([&](auto &fields, HeapTuple row) {
            partition.version =
                mix(index, {HeapTupleHeaderGetRawXmin(row->t_data), class_row(index).relfilenode});
            if (fields.indcheckxmin)
                partition.builder = HeapTupleHeaderGetXmin(row->t_data);
        });
        return partition;
    }

    Oid index_under(Oid parent_index, Oid table) const {
        Oid found = InvalidOid;
        indexes_of(table, snapshot).for_each([&](auto &index, HeapTuple) {
            parents_of(Oid{index.indexrelid}, snapshot).for_each([&](auto &link, HeapTuple) {
                if (link.inhparent == parent_index)
                    found = link.inhrelid;
            });
        });
        if (!OidIsValid(found))
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("index \"%s\" does not cover partition \"%s\"", NameStr(list.index_name),
                           get_rel_name(table)));
        return found;
    }

    // NOLINTNEXTLINE(misc-no-recursion): it checks the stack.
    void add(Oid table, Oid index, bool is_detaching) {
        check_stack_depth();
        const FormData_pg_class row = class_row(table);
        if (row.relkind != RELKIND_PARTITIONED_TABLE) {
            if (!is_heap(row.relam))
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("cannot look up keys in table \"%s\", which is not a heap",
                               NameStr(row.relname)));
            list.partitions.push_back(with_triggers(with_index(table, index)));
            list.partitions.back().is_detaching = is_detaching;
            return;
        }

        list.parents.push_back(table);
        for (const auto &child :
             CatalogRows<FormData_pg_inherits>{InheritsRelationId, InheritsParentIndexId,
                                               Anum_pg_inherits_inhparent, table, snapshot}
                 .all()) {
            const bool is_leaving = is_detaching || child.inhdetachpending;
            // One that has no version may only have been in use.
            if (const Partition *known = old.find(child.inhrelid);
                known != nullptr && changed && (known->version != 0 || !list.guard) &&
                !std::ranges::binary_search(*changed, child.inhrelid)) {
                list.partitions.push_back(*known);
                list.partitions.back().is_detaching = is_leaving;
            } else {
                add(child.inhrelid, index_under(index, child.inhrelid), is_leaving);
            }
        }
    }

    Partition with_triggers(Partition partition) const {
        const auto triggers = list.guard ? list.guard->triggers_on(partition.table, snapshot)
                                         : GuardDefinition::Triggers{};
        partition.trigger = triggers.first;
        // A statement further out goes on with the triggers that it found.
        partition.version =
            triggers.version && !(triggers.is_own_change && is_in_use(partition.table))
                ? mix(list.index_version, {*triggers.version, partition.version})
                : 0;
        return partition;
    }
};

} // namespace

const Partition *PartitionList::find(Oid table) const {
    const Partition *found = std::ranges::lower_bound(partitions, table, {}, &Partition::table);
    return found != partitions.end() && found->table == table ? found : nullptr;
}

// Whatever changes a partition's index or triggers invalidates the partition too. During a reading,
// any relation may turn out to be one.
void Partitions::note_change(Oid relation) {
    if (!OidIsValid(relation) || relation == TriggerRelationId ||
        changed_.size() > list_.partitions.size() + 1000)
        has_all_changed_ = true;
    else if (is_reading_ || relation == list_.index || list_.find(relation) != nullptr ||
             contains(list_.parents, relation))
        changed_.push_back(relation);
}

void Partitions::read() {
    const bool has_failed = std::exchange(is_reading_, true);
    const bool reads_all = std::exchange(has_all_changed_, false) || has_failed;
    MemoryContext context = create_scratch_context();
    in_context(context, [&] {
        const std::span<Oid> changed = copy_of<Oid>(changed_);
        changed_.clear();
        std::ranges::sort(changed);
        InvalidateCatalogSnapshot();
        Reader reader{list_, reads_all ? std::nullopt : std::optional(changed),
                      RegisterSnapshot(GetCatalogSnapshot(InheritsRelationId))};
        reader.read(table_);
        UnregisterSnapshot(reader.snapshot);
        list_ = reader.list;
    });
    MemoryContextSetParent(context, MemoryContextGetParent(list_context_));
    MemoryContextDelete(std::exchange(list_context_, context));

    const std::span<Oid> meanwhile = copy_of<Oid>(changed_);
    changed_.clear();
    is_reading_ = false;
    for (const Oid relation : meanwhile)
        note_change(relation);
}

} // namespace advisory_ingest
