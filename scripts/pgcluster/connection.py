"""Connections, and the means to interleave them without sleeping."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import psycopg
from psycopg.abc import Query

T = TypeVar("T")
Parameters = Sequence[Any] | Mapping[str, Any] | None


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A psycopg connection with shorthands for fetching."""

    @property
    def pid(self) -> int:
        return self.info.backend_pid

    def rows(self, query: Query, parameters: Parameters = None) -> list[tuple[Any, ...]]:
        return self.execute(query, parameters).fetchall()

    def column(self, query: Query, parameters: Parameters = None) -> list[Any]:
        return [value for (value,) in self.rows(query, parameters)]

    def value(self, query: Query, parameters: Parameters = None) -> Any:
        (value,) = self.column(query, parameters)
        return value


def in_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Starts a call that may block. Unlike a pool's thread, a stuck one does not hold up exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_until(condition: Callable[[], object], what: str = "", timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or 'a condition'}")
        time.sleep(0.01)


def wait_until_blocked(observer: Connection, waiter: Connection, timeout: float = 20) -> None:
    """Returns once `waiter` waits for a lock. `observer` is any idle connection to its server."""
    query = "SELECT pg_catalog.pg_blocking_pids(%s) <> '{}'"
    pid = waiter.pid
    wait_until(lambda: observer.value(query, [pid]), f"backend {pid} to block", timeout)
