"""For tests that need something which a contributor's machine may lack."""

import os

import pytest


def skip_unless(available, what):
    """Where the variable CI is set, the lack is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
