"""Throwaway PostgreSQL servers with the extension installed, for tests, benchmarks and the demo."""

from .cluster import Cluster, Database, Settings
from .connection import Connection, in_thread, wait_until, wait_until_blocked
from .installation import CHECKOUT, Build, Installation

__all__ = [
    "CHECKOUT",
    "Build",
    "Cluster",
    "Connection",
    "Database",
    "Installation",
    "Settings",
    "in_thread",
    "wait_until",
    "wait_until_blocked",
]
