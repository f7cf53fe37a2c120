#include "keyed_rows/get_or_create.h"

#include "keyed_rows/keyed_call.h"

namespace advisory_ingest::keyed_rows {

namespace {

void keep_or_insert(KeyedCall &call, RowNumbers numbers) {
    call.find_or_insert(numbers, [&](RowNumbers pending, const KeyedRows::Found &found) {
        call.keep(pending.front(), found);
        return size_t{1};
    });
}

} // namespace

NullableDatum get_or_create_id(Oid target, const Argument &key) {
    if (get_rel_name(target) == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
                errmsg("relation with OID %u does not exist", target));
    const Oid indexed = IndexGetRelation(target, true);
    const Oid table = OidIsValid(indexed) ? indexed : target;
    const KeyedRows &rows =
        KeyedRows::open(table, OidIsValid(indexed) ? target : InvalidOid, IdAsKey::never);
    if (rows.identity().id == InvalidAttrNumber)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("table \"%s\" has no id column", get_rel_name(table)),
                errdetail("The id is an integer primary key, or else the only serial or "
                          "identity column."),
                errhint("Use get_or_create(), which returns whole rows."));
    KeyedCall call(rows, Returning::id);
    keep_or_insert(call, call.read_key(key));
    return call.finish()[0].result;
}

void get_or_create(Oid table, Oid index, const Argument &rows, const ResultRows &results) {
    KeyedCall call(KeyedRows::open(table, index, IdAsKey::never), Returning::row);
    keep_or_insert(call, call.read_objects(rows, [](const WantedRow &, const Position &) {}));
    call.finish_into(results, {BoolGetDatum(true), BoolGetDatum(false), BoolGetDatum(false)});
}

} // namespace advisory_ingest::keyed_rows
