"""Large values, which a batch hands to its INSERT by reference."""

import json

import pytest

LONG_QUERY = " & ".join(f"w{i}" for i in range(150))
CALL = "SELECT get_or_create(NULL::t, %s::jsonb)"


@pytest.mark.parametrize("derived", ["numnode(q)", "length(q::text)"])
@pytest.mark.parametrize(
    "call", [CALL, "SELECT ingest_rows(%s::jsonb, 's')"], ids=["get_or_create", "stream"]
)
def test_a_large_value_of_a_type_that_is_never_toasted(conn, call, derived):
    """Such a type's functions take a pointer to the value for the value."""
    conn.execute(
        f"""CREATE TABLE t (k int UNIQUE, q tsquery, n int GENERATED ALWAYS AS ({derived}) STORED);
            SELECT advisory_ingest.create_stream('s', target => 't', key => '{{k}}')"""
    )
    conn.execute(call, [json.dumps([{"k": k, "q": LONG_QUERY} for k in (1, 2)])])
    assert conn.column(f"SELECT n - {derived} FROM t") == [0, 0]
