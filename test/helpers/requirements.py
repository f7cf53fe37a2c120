"""For tests that need something which a contributor's machine may lack."""

import os
from pathlib import Path

import pytest

from pgcluster import Build


def skip_unless(available, what):
    """Where the variable CI is set, the lack is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def has_extension(name):
    """Whether the server under test has it."""
    return Path(Build().config("sharedir"), "extension", f"{name}.control").exists()
