# Queries for prometheus-postgres-exporter's --extend.query-path. They need a member of pg_monitor,
# connected to a database that has the extension. operations.md has the alerts.

advisory_ingest_stream:
  query: |
    SELECT current_database() AS datname, name, (state = 'ready')::int AS ready, rejected,
           accepted AS accepted_total, duplicates AS duplicates_total, log_bytes + index_bytes AS bytes
    FROM advisory_ingest.streams
  metrics:
    - datname: {usage: LABEL, description: The database}
    - name: {usage: LABEL, description: The stream}
    - ready: {usage: GAUGE, description: 1 if its state is ready}
    - rejected: {usage: GAUGE, description: Rows in its table of rejects}
    - accepted_total: {usage: COUNTER, description: New keys}
    - duplicates_total: {usage: COUNTER, description: Known keys}
    - bytes: {usage: GAUGE, description: The size of its key log and index}

advisory_ingest_counter:
  query: |
    SELECT current_database() AS datname, name, (state = 'ready')::int AS ready,
           accepted AS accepted_total, duplicates AS duplicates_total, hot_ratio::float8, open_holds,
           log_bytes + index_bytes + shard_bytes AS bytes
    FROM advisory_ingest.counters
  metrics:
    - datname: {usage: LABEL, description: The database}
    - name: {usage: LABEL, description: The counter}
    - ready: {usage: GAUGE, description: 1 if its state is ready}
    - accepted_total: {usage: COUNTER, description: New requests}
    - duplicates_total: {usage: COUNTER, description: Retries}
    - hot_ratio: {usage: GAUGE, description: The share of updates that touched no index}
    - open_holds: {usage: GAUGE, description: Holds that are neither confirmed nor expired}
    - bytes: {usage: GAUGE, description: The size of its tables and indexes}

advisory_ingest_guard:
  query: |
    SELECT current_database() AS datname, target::text, name, (state = 'broken')::int AS broken,
           unmapped_partitions
    FROM advisory_ingest.guards
  metrics:
    - datname: {usage: LABEL, description: The database}
    - target: {usage: LABEL, description: The table}
    - name: {usage: LABEL, description: The guarded index}
    - broken: {usage: GAUGE, description: 1 if it may let duplicates in}
    - unmapped_partitions: {usage: GAUGE, description: Partitions that every new key is looked up in}

advisory_ingest_locks:
  query: |
    SELECT current_database() AS datname, in_use::float8 / capacity AS used_ratio,
           (SELECT coalesce(extract(epoch FROM max(waited)), 0)::float8 FROM advisory_ingest.lock_waits
            WHERE database = current_database()) AS longest_wait_seconds
    FROM advisory_ingest.lock_headroom
  metrics:
    - datname: {usage: LABEL, description: The database}
    - used_ratio: {usage: GAUGE, description: The share of the server's lock table that is in use}
    - longest_wait_seconds: {usage: GAUGE, description: The longest present wait for a lock}
