"""What the extension costs the DDL of tables that it has nothing to do with."""

from collections.abc import Iterator

from ..model import Load, Scenario, Side, Size, faster

INPUTS = """
CREATE TABLE plain (id int, note varchar(10));
CREATE TABLE parent (id int) PARTITION BY LIST (id);
CREATE TABLE part PARTITION OF parent FOR VALUES IN (1)"""

# Each group is one transaction, so that the commit hides little.
COMMANDS = {
    "tables": (
        "`CREATE TABLE` with a primary key, and `DROP TABLE`",
        "CREATE TABLE made (id int PRIMARY KEY, note text); DROP TABLE made",
    ),
    "temporary": (
        "`CREATE TEMP TABLE` and `DROP TABLE`",
        "CREATE TEMP TABLE made (id int); DROP TABLE made",
    ),
    "columns": (
        "`ALTER TABLE`: a column's name, type and default",
        """ALTER TABLE plain RENAME note TO remark; ALTER TABLE plain ALTER remark TYPE varchar(10);
           ALTER TABLE plain ALTER remark SET DEFAULT 'none'; ALTER TABLE plain RENAME remark TO note""",
    ),
    "partitions": (
        "`DETACH PARTITION` and `ATTACH PARTITION`",
        """ALTER TABLE parent DETACH PARTITION part;
           ALTER TABLE parent ATTACH PARTITION part FOR VALUES IN (1)""",
    ),
    "indexes": (
        "`CREATE INDEX` and `DROP INDEX`",
        "CREATE INDEX made ON plain (id); DROP INDEX made",
    ),
}


def scenarios(size: Size) -> Iterator[Scenario]:
    streams = rf"""
        SELECT format('CREATE TABLE t%1$s (k int);
                       SELECT advisory_ingest.create_stream(''s%1$s'', ''t%1$s'', ''{{k}}'')', n)
        FROM generate_series(1, {size(1000)}) n \gexec
        VACUUM ANALYZE"""
    without = "DROP EXTENSION advisory_ingest; VACUUM ANALYZE"
    for name, (title, commands) in COMMANDS.items():
        script = f"BEGIN; {commands}; COMMIT;".replace("; ", ";\n")
        yield Load(
            name=f"ddl/{name}",
            title=title,
            inputs=INPUTS,
            clients=1,
            transactions=size(1500),
            ours=Side("with 1,000 streams", script, setup=streams),
            peer=Side("without the extension", script, setup=without),
            targets=[faster(0.91)],
            suite="sweep",
        )
