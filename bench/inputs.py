"""SQL for inputs that several features use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Keys:
    """A kind of key. `expression` gives the key numbered `i`, a bigint, the same in every run."""

    description: str
    type: str
    expression: str


RANDOM_HEX = "encode(int8send(hashint8extended(i, 1)) || int8send(hashint8extended(i, 2)), 'hex')"

UUID = Keys("random uuid", "uuid", f"{RANDOM_HEX}::uuid")
TEXT = Keys("random 32-byte text", "text", RANDOM_HEX)
ORDERED_UUID = Keys(
    "time-ordered uuid", "uuid", f"(lpad(to_hex(i / 100), 12, '0') || left({RANDOM_HEX}, 20))::uuid"
)
SERIAL = Keys("ascending bigint", "bigint", "i")
BIGINT = Keys("random bigint", "bigint", "hashint8extended(i, 1)")
SHORT_TEXT = Keys(
    "random 12-byte text", "text", "encode(int8send(hashint8extended(i, 1)), 'base64')"
)
LONG_TEXT = Keys("random 256-byte text", "text", f"repeat({RANDOM_HEX}, 8)")


def whole_rounds(transactions: int, clients: int) -> int:
    """The nearest count below that gives every client the same share."""
    return max(1, transactions // clients) * clients


def uncompressed(table: str, query: str) -> str:
    """A table of the query's rows, stored so that reading them costs as little as it can."""
    return f"""
        CREATE TABLE {table} AS {query} WITH NO DATA;
        SELECT format('ALTER TABLE {table} ALTER %I SET STORAGE EXTERNAL', attname)
        FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attlen = -1 \\gexec
        INSERT INTO {table} {query};
    """


def batches(count: int, batch: int, first: int | str = 0, **columns: str) -> str:
    """The table `batches`, with `n` from 0 as its primary key and an array in each of `columns`.

    A column is given as an expression of `i`, which numbers the elements from `first`.
    """
    numbers = f"generate_series({first} + n * {batch}, {first} + (n + 1) * {batch} - 1) AS i"
    arrays = [f"ARRAY(SELECT {value} FROM {numbers}) AS {name}" for name, value in columns.items()]
    query = f"SELECT n, {', '.join(arrays)} FROM generate_series(0::bigint, {count - 1}) AS n"
    return uncompressed("batches", query) + "ALTER TABLE batches ADD PRIMARY KEY (n);"
