
-- Takes and releases get one more argument, here and in the proxy. Users' views and grants depend
-- on these functions, so they cannot be dropped, and a second form would make calls ambiguous. As
-- in the updates of contrib's modules, the signatures are changed in the catalog. The statements
-- that follow then set the defaults, which the planner adds to stored calls.
UPDATE pg_proc p
SET pronargs = pronargs + 1,
    proargtypes = (proargtypes::text || ' ' || added.type::oid)::oidvector,
    proargnames = proargnames || added.name,
    pronargdefaults = 0,
    proargdefaults = NULL
FROM (VALUES ('{sharded_take,sharded_take_all,shard_take,local_take}'::name[], 'hold', 'interval'::regtype),
             ('{sharded_release,shard_release,local_release}', 'keep', 'bigint')) added (functions, name, type),
     pg_depend d, pg_extension e
WHERE p.proname = ANY (added.functions) AND added.name <> ALL (p.proargnames)
  AND (d.classid, d.objid, d.deptype, d.refobjid) = (p.tableoid, p.oid, 'e', e.oid)
  -- Only the extension that is being updated has its new version by now.
  AND e.extname IN ('advisory_ingest', 'advisory_ingest_proxy') AND e.extversion <> '0.1.0';
