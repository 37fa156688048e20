"""`nox -s tests` checks the types for its own system. This checks them for the others."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.second_tier


@pytest.mark.parametrize("system", sorted({"linux", "darwin", "win32"} - {sys.platform}))
def test_the_source_has_no_type_error(system):
    options = ["--platform", system, "--cache-dir", f".mypy_cache/{system}"]
    command, root = [sys.executable, "-m", "mypy", *options], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
