"""The SQL examples of the README and the manual work, and give the results that they show."""

import pytest

from doc_examples import PAGES, code_blocks, run_sql


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_blocks(page, "sql")], ids=lambda page: page.name
)
def test_sql_examples(db, page):
    if "CREATE EXTENSION advisory_ingest" in "".join(code_blocks(page, "sql")):
        db = db.cluster.create_database("bare", extension=False)
    run_sql(page, db)
