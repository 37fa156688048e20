"""What one warm process on one thread cannot show. `nox -s crashes` repeats the races."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes.programs import OTHERS, RACES

pytestmark = pytest.mark.second_tier


def run_module(*arguments):
    """In a fresh process, without the limits on threads and on XLA that the suite sets."""
    limits = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "XLA_FLAGS")
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env={name: x for name, x in os.environ.items() if name not in limits},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("name", [*RACES, *OTHERS])
def test_the_program_ends_well(name, pytestconfig):
    if name.startswith("fork") and not hasattr(os, "fork"):
        pytest.skip("this system has no fork")
    if name.startswith("without_memory") and sys.platform != "linux":
        pytest.skip("only Linux keeps to a limit on a process's memory")
    for _ in range(pytestconfig.getoption("repeats") if name in RACES else 1):
        run_module("tests.processes.programs", name)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks for each name")
@pytest.mark.parametrize("framework", ["torch", "jax", "keras"])
def test_any_private_name_of_a_framework_may_vanish(framework):
    run_module("tests.processes.vanishing", framework)


def test_a_device_without_float64():
    run_module("tests.processes.no_float64")
