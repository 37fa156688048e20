"""A short run of the fuzzer. `nox -s fuzz` is the long one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

if sys.platform == "win32":
    pytest.skip("guard pages need mprotect", allow_module_level=True)

import xploss
from tests.cases import CASES, every_case, needs
from tests.fuzz.calls import Draw
from tests.fuzz.routes import difference, outcome

pytestmark = pytest.mark.second_tier


def python(*arguments):
    """In a process of its own, since a step into a guard page ends it."""
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)


def test_kernels_and_formulas_agree():
    done = python("-m", "tests.fuzz", "--calls", str(len(CASES)))
    assert done.returncode == 0, done.stdout + done.stderr


@every_case
@needs("any shape", "adapter")
def test_no_case_is_refused_so_often_that_it_goes_unchecked(case):
    def is_accepted(seed):
        call = Draw(np.random.default_rng(seed), case, special=0).call()
        with xploss.use_kernels(False), np.errstate(all="ignore"):
            return call is not None and not isinstance(outcome(call.run), Exception)

    assert sum(map(is_accepted, range(6))) >= 3


def test_a_read_past_an_array_crashes():
    program = """if True:
        import ctypes, numpy as np
        from tests.fuzz.layouts import lay_out
        x = lay_out(np.random.default_rng(0), np.ones(3), tidy=True)
        print(ctypes.string_at(x.ctypes.data, x.nbytes) == x.tobytes(), flush=True)
        ctypes.string_at(x.ctypes.data - 1, x.nbytes + 2)"""
    done = python("-c", program)
    assert done.stdout == "True\n"
    assert done.returncode < 0


@pytest.mark.parametrize("wrong", [1.01, np.nan, np.inf])
def test_one_wrong_element_is_a_difference(wrong):
    want = np.ones(100, "float32")
    assert difference([want], [want], [want]) is None
    assert "1 of 100, at (99,)" in difference(
        [np.append(want[1:], np.float32(wrong))], [want], [want]
    )
