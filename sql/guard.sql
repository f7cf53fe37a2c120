-- What a user of guards reads: results, messages and hints.
\set SHOW_CONTEXT never
SET client_min_messages = notice;
CREATE TABLE members (id serial PRIMARY KEY, email text, badge int UNIQUE, deleted boolean DEFAULT false);
INSERT INTO members (email) VALUES ('ann@example.com'), ('Ann@example.com'), ('bob@example.com');
CREATE INDEX members_email ON members (lower(email)) WITH (fillfactor = 80) WHERE NOT deleted;
COMMENT ON INDEX members_email IS 'for logging in';
SELECT get_or_create_id('members_email', 'bob@example.com');
SELECT advisory_ingest.guard_unique('members');
SELECT advisory_ingest.guard_unique('members_email', nulls_distinct => false);
SELECT name, target, state, next_step FROM advisory_ingest.guards;

COPY members (email) FROM STDIN;
cy@example.com
BOB@example.com
\.
SELECT advisory_ingest.guard_unique('members_email', 'skip');
COPY members (email) FROM STDIN;
cy@example.com
BOB@example.com
\.
SELECT advisory_ingest.promote('members_email');
SELECT advisory_ingest.guard_unique('members_email', nulls_distinct => false);
SELECT (stored).*, created FROM get_or_create(NULL::members, '[{"email": "di@example.com"}, {"email": "ANN@example.com"}]');
DROP INDEX CONCURRENTLY members_email;

SELECT * FROM advisory_ingest.find_duplicates('members_email');
SELECT advisory_ingest.promote('members_email');
CREATE TABLE posts (author int REFERENCES members ON DELETE CASCADE);
INSERT INTO posts VALUES (2);
CALL advisory_ingest.remove_duplicates('members_email', dry_run => true);
CALL advisory_ingest.remove_duplicates('members_email');
CALL advisory_ingest.remove_duplicates('members_email', repoint => true);
SELECT name, target, state, next_step FROM advisory_ingest.guards;

SELECT advisory_ingest.promote('members_email') \gexec
SELECT advisory_ingest.promote('members_email');
SELECT pg_get_indexdef('members_email'::regclass), obj_description('members_email'::regclass, 'pg_class');
SELECT get_or_create_id('members', 'bob@example.com');
SELECT get_or_create_id('members_email', 'bob@example.com');
DROP TABLE posts, members, advisory_ingest.members_email_removed;
