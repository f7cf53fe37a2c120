-- Who may use a stream.

CREATE FUNCTION advisory_ingest.stream_arbiter(name text) RETURNS text[]
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.stream_arbiter IS
    'Internal: the columns of the target''s unique index on the key, or null.';

CREATE FUNCTION advisory_ingest.default_sequences(target regclass) RETURNS SETOF regclass
    LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT s.oid::regclass
    FROM pg_attrdef d
    JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass
    JOIN pg_class s ON s.oid = refobjid AND s.relkind = 'S'
    WHERE d.adrelid = target;
END;
COMMENT ON FUNCTION advisory_ingest.default_sequences IS
    'Internal: the sequences that a table''s defaults draw from.';

CREATE FUNCTION advisory_ingest.is_granted(acl aclitem[], role name, privilege text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM aclexplode(acl)
                   WHERE privilege_type = privilege
                     AND grantee = coalesce((SELECT oid FROM pg_roles WHERE rolname = role), 0));
COMMENT ON FUNCTION advisory_ingest.is_granted IS
    'Internal: whether the role itself has been granted that, not one that it is a member of.';

CREATE FUNCTION advisory_ingest.is_unique_with(target regclass, columns text[]) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM pg_index
                   WHERE indrelid = target AND indisunique
                     AND indkey[:indnkeyatts - 1] @> ARRAY(SELECT attnum FROM pg_attribute
                                                           WHERE attrelid = target AND attname = ANY (columns)));
COMMENT ON FUNCTION advisory_ingest.is_unique_with IS
    'Internal: whether some unique index has all of those columns.';

CREATE FUNCTION advisory_ingest.grant_stream(name text, role name)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    pages CONSTANT regclass := advisory_ingest.lock_for_grant('stream', name, role);
    target CONSTANT regclass := (SELECT d.target FROM advisory_ingest.definitions('stream', name) d);
    needed text;
BEGIN
    EXECUTE format('GRANT INSERT ON %s TO %I', pages, role);
    PERFORM advisory_ingest.grant_schemas(role, target), advisory_ingest.grant_inlets(name);

    FOR needed IN
        SELECT format('INSERT ON %s', target) WHERE target IS NOT NULL
        UNION
        SELECT format('USAGE ON SEQUENCE %s', s) FROM advisory_ingest.default_sequences(target) s
        UNION
        -- ON CONFLICT reads these. INSERT on the column adds no right: it is how revoke_stream knows
        -- the grant, whatever has become of the index or the column's name.
        SELECT format('SELECT (%1$I), INSERT (%1$I) ON %2$s', c, target)
        FROM unnest(advisory_ingest.stream_arbiter(name)) c
    LOOP
        EXECUTE format('GRANT %s TO %I', needed, role);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_stream IS 'Gives a role all that ingesting into the stream needs.';

CREATE FUNCTION advisory_ingest.grant_new_target(name text, old_target regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target CONSTANT regclass := (SELECT d.target FROM advisory_ingest.definitions('stream', name) d);
    loses_row_security CONSTANT boolean := (SELECT relrowsecurity FROM pg_class WHERE oid = old_target)
                                           > (SELECT relrowsecurity FROM pg_class WHERE oid = target);
    sender name;
BEGIN
    FOR sender IN
        SELECT CASE acl.grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(acl.grantee) END
        FROM advisory_ingest.definitions('stream', name) d
        JOIN pg_class pages ON pages.oid = d.pages, aclexplode(pages.relacl) acl
        WHERE acl.privilege_type = 'INSERT' AND acl.grantee <> pages.relowner
    LOOP
        CONTINUE WHEN NOT has_table_privilege(sender, old_target, 'INSERT');
        IF loses_row_security AND NOT has_table_privilege(sender, target, 'INSERT') THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('table %s lacks the row security of table %s', target, old_target),
                DETAIL = format('Role %I could insert any row.', sender),
                HINT = 'Enable row security on it first, or grant that role INSERT on it.';
        END IF;
        PERFORM advisory_ingest.grant_stream(name, sender);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_new_target IS
    'Internal: opens a stream''s target to those of its senders who could insert into the one before.';

CREATE FUNCTION advisory_ingest.revoke_stream(name text, role name)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    stream record;
    granted text;
BEGIN
    EXECUTE format('REVOKE INSERT ON %s FROM %I', advisory_ingest.lock_for_grant('stream', name, role), role);
    SELECT * INTO stream FROM advisory_ingest.definitions('stream', name);
    IF stream.target IS NULL THEN
        RETURN;
    END IF;

    FOREACH granted IN ARRAY ARRAY(
        WITH remaining AS (
            SELECT s.key FROM advisory_ingest.definitions(of_relation => stream.target) s
            JOIN pg_class pages ON pages.oid = s.pages
            WHERE s.target = stream.target AND advisory_ingest.is_granted(pages.relacl, role, 'INSERT'))
        SELECT format('INSERT ON %s', inlet) FROM advisory_ingest.inlets_of(name) inlet
        UNION
        SELECT format('INSERT ON %s', stream.target) WHERE NOT EXISTS (TABLE remaining)
        UNION
        -- 0.1.0 granted no INSERT on the columns, so the key and its present indexes stand in.
        SELECT format('SELECT (%I) ON %s', attname, stream.target)
        FROM pg_attribute
        WHERE attrelid = stream.target AND attnum > 0 AND NOT attisdropped
          AND (advisory_ingest.is_granted(attacl, role, 'INSERT') OR attname = ANY (stream.key)
               OR advisory_ingest.is_unique_with(attrelid, stream.key || attname::text))
          AND NOT EXISTS (SELECT FROM remaining r
                          WHERE advisory_ingest.is_unique_with(attrelid, r.key || attname::text))
        UNION
        SELECT format('USAGE ON SEQUENCE %s', s)
        FROM advisory_ingest.default_sequences(stream.target) s
        WHERE NOT EXISTS (TABLE remaining) AND NOT EXISTS (
            SELECT FROM pg_depend JOIN pg_attrdef d ON classid = d.tableoid AND objid = d.oid
            WHERE refclassid = 'pg_class'::regclass AND refobjid = s AND d.adrelid <> stream.target
              AND has_any_column_privilege(role, d.adrelid, 'INSERT')))
    LOOP
        EXECUTE format('REVOKE %s FROM %I', granted, role);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.revoke_stream IS
    'Takes the stream from a role, and its target too unless another stream of the role needs it.';
