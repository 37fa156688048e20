"""The oracle and the comparison themselves: they must fail what is wrong."""

import numpy as np
import pytest

import xploss
from tests.cases import CASES
from tests.support import oracle, recorded
from tests.support.case import Case
from tests.support.compare import assert_close
from tests.support.oracle import Oracle
from tests.support.sweep import vector_for

PRED, TARGET = np.array([3.0]), np.array([1.0])


@pytest.fixture(autouse=True)
def _empty_record(monkeypatch):
    monkeypatch.setattr(recorded, "_record", lambda path, record={}: record)


def test_the_record_is_current(monkeypatch):
    """Or the suite would spend minutes on computing it again. `nox -s oracle` rewrites it."""
    monkeypatch.undo()
    on_record = recorded._record.__wrapped__(recorded.PATH)
    monkeypatch.setattr(recorded, "_record", lambda path: on_record)
    monkeypatch.setattr(recorded, "_encoded", lambda _: pytest.fail("Run `nox -s oracle`."))
    for case in (case for case in CASES if case.can("bound")):
        inputs = case.sample()
        Oracle(case, inputs, vector_for(inputs[0])).units[0].exact(np.finfo("float32"))


def check_slope(slope, *, delta=0.5, factor=1, pred=PRED):
    def reference(s, x, t):
        calls.append(x)
        return factor * s.delta * (abs(x - t) - s.delta / 2)

    calls, case = [], Case(xploss.HuberLoss(delta), reference, shape=(1,))
    Oracle(case, [pred, TARGET], TARGET).assert_within_contract("pred", np.array([slope]))
    return len(calls)


def test_a_recorded_result_is_used_and_still_fails_a_wrong_one():
    assert check_slope(0.5) > 10 * check_slope(0.5)
    with pytest.raises(AssertionError, match="eps"):
        check_slope(0.5 + 1e-14)


def test_no_recorded_result_outlives_its_inputs_settings_or_definition(monkeypatch):
    afresh = check_slope(0.5)
    check_slope(-0.5, pred=np.array([-1.0]))  # which has the same value
    check_slope(0.25, delta=0.25)
    check_slope(1.0, factor=2)
    monkeypatch.setattr(oracle, "_sources", lambda reference: "edited")
    assert check_slope(0.5) == afresh


def test_a_result_that_the_dtype_cannot_hold_counts_as_skipped():
    case = Case(xploss.MSELoss(), lambda s, x, t: (x - t) ** 2, shape=(1,))
    exact = Oracle(case, [np.array([1e30]), TARGET], TARGET)
    assert (sum(exact.skipped("float32")), sum(exact.skipped("float64"))) == (1, 0)


@pytest.mark.parametrize("wrong", [1.001, np.nan, np.inf])
def test_a_large_element_hides_no_error_in_the_others(wrong):
    want = np.array([1e9, 1, 1, np.inf, np.nan], "float32")
    assert_close(want, want)
    with pytest.raises(AssertionError, match=r"at \[\[1\]\]"):
        assert_close(want * np.array([1, wrong, 1, 1, 1], "float32"), want)
