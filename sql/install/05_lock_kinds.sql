
-- The same list as LockKind in src/locking/locks.h.
CREATE VIEW advisory_ingest.lock_kinds (kind, objsubid) AS
VALUES ('ledger_bucket', 24001::smallint),
       ('ledger_rebuild', 24002::smallint),
       ('waiting', 24003::smallint),
       ('guard_key', 24004::smallint),
       ('counter_shard', 24005::smallint),
       ('user_key', 24006::smallint),
       ('user_namespace', 24007::smallint),
       ('permit', 24008::smallint),
       ('label', 24009::smallint),
       ('key_map', 24010::smallint),
       ('guard_partitions', 24020::smallint);
COMMENT ON VIEW advisory_ingest.lock_kinds IS
    'the kinds of advisory lock that the extension takes, by their objsubid in pg_locks';
GRANT SELECT ON advisory_ingest.lock_kinds TO PUBLIC;
