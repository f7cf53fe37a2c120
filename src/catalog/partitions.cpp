#include "catalog/partitions.h"

#include "catalog/indexes.h"
#include "keys/keys.h"
#include "server/catalog.h"

namespace advisory_ingest {

namespace {

bool is_heap(Oid access_method) {
    HeapTuple row = catalog_row(AMOID, access_method);
    const Oid handler = reinterpret_cast<Form_pg_am>(GETSTRUCT(row))->amhandler;
    ReleaseSysCache(row);
    return GetTableAmRoutine(handler) == GetHeapamTableAmRoutine();
}

bool is_in_use(Oid table) {
    Relation relation = RelationIdGetRelation(table);
    const bool in_use = relation->rd_refcnt > 1;
    RelationClose(relation);
    return in_use;
}

const Partition *find_in(std::span<const Partition> partitions, Oid table) {
    const auto found = std::ranges::lower_bound(partitions, table, {}, &Partition::table);
    return found != partitions.end() && found->table == table ? &*found : nullptr;
}

template <typename T>
void assign(Vector<T> &to, const Vector<T> &from) {
    to.clear();
    for (const T &item : from)
        to.push_back(item);
}

} // namespace

// One reading of the catalogs.
class Partitions::Reader {
public:
    Reader(const Partitions &known, std::span<const Partition> unchanged) : unchanged_(unchanged) {
        InvalidateCatalogSnapshot();
        snapshot_ = RegisterSnapshot(GetCatalogSnapshot(InheritsRelationId));

        index = valid_copy_of(known.table_, known.index_, snapshot_);
        if (!OidIsValid(index))
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("the index on the key of table \"%s\" is missing or not valid",
                           get_rel_name(known.table_)));
        name_ = class_row(index).relname;
        index_version = index_state(index).version;
        if (class_row(known.table_).relkind == RELKIND_PARTITIONED_TABLE)
            guard = guard_on(known.table_, NameStr(name_));
        if (index_version != known.index_version_ ||
            strcmp(guard_name(), known.guard_name_.data()) != 0)
            unchanged_ = {};

        add(known.table_, index, false);
        std::ranges::sort(partitions, {}, &Partition::table);
        UnregisterSnapshot(snapshot_);
    }

    const char *guard_name() const { return guard ? guard->trigger : ""; }

    Oid index;
    uint64 index_version;
    std::optional<GuardDefinition> guard;
    Vector<Partition> partitions;
    Vector<Oid> parents;

private:
    template <typename Fields, typename Visit>
    void for_each(CatalogRows rows, Visit visit) const {
        rows.snapshot = snapshot_;
        rows.for_each([&](HeapTuple row, TupleDesc) {
            CHECK_FOR_INTERRUPTS();
            visit(*reinterpret_cast<const Fields *>(GETSTRUCT(row)), row->t_data);
        });
    }

    FormData_pg_class class_row(Oid relation) const {
        FormData_pg_class found{};
        for_each<FormData_pg_class>(
            {RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, relation},
            [&](const FormData_pg_class &row, HeapTupleHeader) { found = row; });
        return found;
    }

    struct IndexState {
        uint64 version; // changes when the index is replaced or rebuilt, or has been invalid
        TransactionId builder;
    };
    IndexState index_state(Oid of) const {
        IndexState state{};
        for_each<FormData_pg_index>(
            {IndexRelationId, IndexRelidIndexId, Anum_pg_index_indexrelid, of},
            [&](const FormData_pg_index &row, HeapTupleHeader header) {
                state = {mix(of, {HeapTupleHeaderGetRawXmin(header), class_row(of).relfilenode}),
                         row.indcheckxmin ? HeapTupleHeaderGetXmin(header) : InvalidTransactionId};
            });
        return state;
    }

    Oid index_under(Oid parent_index, Oid table) const {
        Oid found = InvalidOid;
        for_each<FormData_pg_index>(indexes_of(table), [&](const auto &row, HeapTupleHeader) {
            for_each<FormData_pg_inherits>({InheritsRelationId, InheritsRelidSeqnoIndexId,
                                            Anum_pg_inherits_inhrelid, row.indexrelid},
                                           [&](const auto &link, HeapTupleHeader) {
                                               if (link.inhparent == parent_index)
                                                   found = link.inhrelid;
                                           });
        });
        if (!OidIsValid(found))
            ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                    errmsg("index \"%s\" does not cover partition \"%s\"", NameStr(name_),
                           get_rel_name(table)));
        return found;
    }

    // NOLINTNEXTLINE(misc-no-recursion): it checks the stack.
    void add(Oid table, Oid its_index, bool is_detaching) {
        check_stack_depth();
        const FormData_pg_class row = class_row(table);
        if (row.relkind != RELKIND_PARTITIONED_TABLE) {
            if (!is_heap(row.relam))
                ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                        errmsg("cannot look up keys in table \"%s\", which is not a heap",
                               NameStr(row.relname)));
            partitions.push_back(read_partition(table, its_index));
            partitions.back().is_detaching = is_detaching;
            return;
        }

        parents.push_back(table);
        Vector<FormData_pg_inherits> children;
        for_each<FormData_pg_inherits>(
            {InheritsRelationId, InheritsParentIndexId, Anum_pg_inherits_inhparent, table},
            [&](const auto &link, HeapTupleHeader) { children.push_back(link); });
        for (const FormData_pg_inherits &child : children) {
            const bool is_leaving = is_detaching || child.inhdetachpending;
            if (const Partition *old = find_in(unchanged_, child.inhrelid)) {
                partitions.push_back(*old);
                partitions.back().is_detaching = is_leaving;
            } else {
                add(child.inhrelid, index_under(its_index, child.inhrelid), is_leaving);
            }
        }
    }

    Partition read_partition(Oid table, Oid its_index) const {
        const IndexState state = index_state(its_index);
        Partition partition{.table = table, .index = its_index, .builder = state.builder};
        if (!guard)
            return partition;
        const GuardDefinition::Triggers triggers = guard->triggers_on(table, snapshot_);
        partition.trigger = triggers.first;
        // A statement further out goes on with the triggers that it found.
        if (triggers.version && !(triggers.is_own_change && is_in_use(table)))
            partition.version = mix(index_version, {*triggers.version, state.version});
        return partition;
    }

    std::span<const Partition> unchanged_;
    Snapshot snapshot_;
    NameData name_;
};

const Partition *Partitions::find(Oid table) const {
    return find_in(partitions_, table);
}

// Whatever changes a partition's index or triggers invalidates the partition too.
void Partitions::note_change(Oid relation) {
    if (!OidIsValid(relation) || relation == TriggerRelationId)
        has_changed_ = has_all_changed_ = true;
    else if (const Partition *partition = find(relation))
        has_changed_ = is_stale_[partition - partitions_.begin()] = true;
    else if (relation == index_ || std::ranges::count(parents_, relation) > 0)
        has_changed_ = true;
    else
        has_unknown_changed_ = true;
}

void Partitions::read() {
    const bool reads_all = has_all_changed_ || is_reading_;
    is_reading_ = true;
    has_changed_ = has_all_changed_ = has_unknown_changed_ = false;

    MemoryContext scratch = create_scratch_context();
    Vector<bool> is_stale;
    const Reader now = in_context(scratch, [&] {
        Vector<Partition> unchanged;
        // One that has no version may only have been in use.
        for (size_t i = 0; i < partitions_.size(); i++)
            if (!std::exchange(is_stale_[i], false) && !reads_all &&
                (!is_guarded() || partitions_[i].version != 0))
                unchanged.push_back(partitions_[i]);
        const Reader reader(*this, unchanged);
        for (const Partition &partition : reader.partitions) {
            const Partition *old = find(partition.table);
            is_stale.push_back(old != nullptr ? is_stale_[old - partitions_.begin()]
                                              : has_unknown_changed_);
        }
        return reader;
    });
    if (!std::ranges::equal(now.partitions, partitions_) ||
        !std::ranges::equal(now.parents, parents_) || now.index != index_) {
        generation_++;
        has_changed_ |= has_unknown_changed_;
    }
    in_context(context_, [&] {
        // The callback needs the two of one length, also after an error.
        is_stale_.reserve(is_stale.size());
        partitions_.reserve(is_stale.size());
        assign(is_stale_, is_stale);
        assign(partitions_, now.partitions);
        assign(parents_, now.parents);
        builders_.clear();
        for (const Partition &partition : partitions_)
            if (TransactionIdIsValid(partition.builder))
                builders_.push_back(partition.builder);
    });
    index_ = now.index;
    index_version_ = now.index_version;
    strlcpy(guard_name_.data(), now.guard_name(), guard_name_.size());
    MemoryContextDelete(scratch);
    is_reading_ = false;
}

} // namespace advisory_ingest
