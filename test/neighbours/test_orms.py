"""Runs the small projects in orms/, each with its own tools for migrations and tests."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pgcluster import CHECKOUT

PROJECTS = Path(__file__).with_name("orms")
PROTECTED = """SELECT (SELECT count(*) FROM advisory_ingest.guards),
                      (SELECT count(*) FROM advisory_ingest.streams WHERE name = 'clicks'),
                      (SELECT count(*) FROM pg_foreign_table)"""
LEFT_BEHIND = "SELECT relname FROM pg_class WHERE relname ~ 'orders|clicks'"


@pytest.fixture
def bare(db):
    return db.cluster.create_database("bare", extension=False)


def run(database, project, *command):
    variables = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONDONTWRITEBYTECODE": "1"}
    environment = database.environment() | variables
    subprocess.run(command, cwd=PROJECTS / project, env=environment, check=True)


def test_django(bare):
    def manage(*arguments):
        run(bare, "django", sys.executable, "-m", "django", *arguments)

    manage("migrate")
    assert bare.rows(PROTECTED) == [(1, 1, 1)]
    manage("test", "--no-input")
    manage("migrate", "shop", "zero")
    assert bare.rows(LEFT_BEHIND) == []


def test_sqlalchemy_and_alembic(bare):
    run(bare, "sqlalchemy", sys.executable, "-m", "alembic", "upgrade", "head")
    bare.cluster.database().execute("CREATE DATABASE copy TEMPLATE bare")
    run(bare.cluster.database("copy"), "sqlalchemy", sys.executable, "-m", "unittest", "tests")
    run(bare, "sqlalchemy", sys.executable, "-m", "alembic", "downgrade", "base")
    assert bare.rows(LEFT_BEHIND) == []


def test_activerecord(bare, tmp_path):
    def ruby(database, *arguments):
        run(database, "activerecord", "ruby", *arguments)

    def copy_by(format, file):
        copy = bare.cluster.create_database(format, extension=False)
        ruby(bare, "tasks.rb", "dump", format, tmp_path / file)
        ruby(copy, "tasks.rb", "load", format, tmp_path / file)
        return copy

    ruby(bare, "tasks.rb", "migrate")
    assert copy_by("ruby", "schema.rb").rows(PROTECTED) == [(0, 0, 0)]
    copy = copy_by("sql", "structure.sql")
    assert copy.rows(PROTECTED) == [(1, 1, 1)]
    ruby(copy, "tests.rb")
    ruby(bare, "tasks.rb", "rollback")
    assert bare.rows(LEFT_BEHIND) == []


@pytest.mark.parametrize("language, suffix", [("python", "py"), ("ruby", "rb")])
def test_the_manual_quotes_the_projects(language, suffix):
    manual = (CHECKOUT / "docs" / "orms.md").read_text()
    examples = re.findall(rf"^```{language}\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    source = " ".join(" ".join(file.read_text().split()) for file in PROJECTS.rglob(f"*.{suffix}"))
    assert examples
    for paragraph in "\n".join(examples).split("\n\n"):
        assert " ".join(paragraph.split()) in source
