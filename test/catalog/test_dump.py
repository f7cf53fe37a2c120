"""Dump and restore, in each form, followed by a replay of every event."""

import pytest

from shop import Shop

PSQL = ["psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1"]


def empty_database(db):
    return db.cluster.create_database("restored", extension=False)


def archive_of(db, directory, *options):
    db.run("pg_dump", "--format=directory", "--no-sync", "--file", directory / "dump", *options)
    return directory / "dump"


def restore(db, archive, *options):
    db.run("pg_restore", "--exit-on-error", "--dbname", db.name, *options, archive)


@pytest.mark.parametrize("altered", [False, True])
def test_plain(db, altered):
    shop = Shop.open(db, altered=altered)
    restored = empty_database(db)
    restored.run(*PSQL, input=db.run("pg_dump"))
    shop.replay(restored)


def test_inserts_in_one_transaction(db):
    shop = Shop.open(db, altered=True)
    restored = empty_database(db)
    restored.run(*PSQL, "--single-transaction", input=db.run("pg_dump", "--column-inserts"))
    shop.replay(restored)


@pytest.mark.parametrize("altered", [False, True])
def test_parallel(db, tmp_path, altered):
    shop = Shop.open(db, altered=altered)
    restored = empty_database(db)
    restore(restored, archive_of(db, tmp_path, "--jobs=3"), "--jobs=4")
    shop.replay(restored)


@pytest.mark.parametrize("options", [[], ["--jobs=4"], ["--disable-triggers"]], ids=str)
def test_schema_and_then_data(db, tmp_path, options):
    shop = Shop.open(db, altered=True)
    archive, restored = archive_of(db, tmp_path), empty_database(db)
    restore(restored, archive, "--schema-only")
    restore(restored, archive, "--data-only", *options)
    shop.replay(restored)


@pytest.mark.parametrize("altered", [False, True])
def test_data_into_a_database_made_by_the_same_migrations(db, altered):
    shop = Shop.open(db, altered=altered)
    restored = db.cluster.create_database("restored")
    Shop.install(restored, altered=altered)
    restored.run(*PSQL, input=db.run("pg_dump", "--data-only"))
    shop.replay(restored)


def test_over_the_database_itself(db, tmp_path):
    shop = Shop.open(db, altered=True)
    archive = archive_of(db, tmp_path)
    shop.replay(db)
    restore(db, archive, "--clean", "--if-exists")
    shop.replay(db)


def test_the_extension_in_its_own_schema(db):
    db.execute(
        """DROP EXTENSION advisory_ingest;
           CREATE SCHEMA advisory_ingest;
           CREATE EXTENSION advisory_ingest SCHEMA advisory_ingest"""
    )
    restored = empty_database(db)
    for database in (db, restored):
        db.execute(f"ALTER DATABASE {database.name} SET search_path = advisory_ingest")
    shop = Shop.open(db)
    restored.run(*PSQL, input=db.run("pg_dump"))
    shop.replay(restored)


def test_duplicates_older_than_their_guard_are_kept(db, tmp_path):
    db.execute(
        """CREATE TABLE tags (name text);
           INSERT INTO tags VALUES ('twin'), ('twin');
           CREATE INDEX tags_name ON tags (name);
           SELECT advisory_ingest.guard_unique('tags_name', 'skip')"""
    )
    restored = empty_database(db)
    restore(restored, archive_of(db, tmp_path), "--jobs=4")
    restored.execute("INSERT INTO tags VALUES ('twin')")
    assert restored.value("SELECT count(*) FROM tags") == 2
