"""Runs the examples of a page of the manual. CONTRIBUTING.md gives the notation."""

import re

from pgcluster import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("README.md"), *CHECKOUT.glob("docs/*.md")])
FENCE = re.compile(r"^(<!-- not run.*?-->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
PROMISE = re.compile(r";\s+-- (returns|raises) (.+)$")
MARK = "@@@"


def code_blocks(page, language):
    blocks = FENCE.findall(page.read_text())
    return [code for skipped, named, code in blocks if named == language and not skipped]


def section_of(page, heading, directory):
    """One section as a page of its own, for the test that has what its examples need."""
    text = page.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (directory / page.name).write_text(re.sub(r"<!-- not run here.*\n", "", text))
    assert code_blocks(directory / page.name, "sql")
    return directory / page.name


def run_sql(page, db):
    """Feeds the page's SQL to one psql, and checks what its comments promise."""
    script, promises = [], []
    for line in "".join(code_blocks(page, "sql")).splitlines():
        match = PROMISE.search(line)
        if not match:
            script.append(line)
            continue
        # psql obeys a backslash command at once, even in the middle of a statement.
        if match[1] == "returns":
            script += [rf"\echo {MARK}", line, rf"\echo {MARK}"]
            promises.append((line, match[2]))
        else:
            script += [r"\set ON_ERROR_STOP off", line, r"\set ON_ERROR_STOP on"]
            script += [rf"\echo {MARK} :SQLSTATE {MARK}"]
            promises.append((line, match[2][:5]))

    options = ["-XAtq", "--set=ON_ERROR_STOP=on", "--field-separator= | ", "--pset=null=null"]
    output = db.run("psql", *options, "--file=-", input="\n".join(script))
    for (line, promised), printed in zip(promises, output.split(MARK)[1::2], strict=True):
        rows = [
            " | ".join({"t": "true", "f": "false"}.get(field, field) for field in row.split(" | "))
            for row in printed.strip().splitlines()
        ]
        assert ("; ".join(rows) or "no rows") == promised, line
