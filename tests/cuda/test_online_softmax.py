"""The sums of a softmax, kept beside a running maximum."""

import mpmath
import numpy as np
import pytest

import xploss
from tests.cuda.layouts import normal
from tests.support.compare import assert_close
from xploss.cupy import kernel_source
from xploss.special import log_softmax, row_sum

LOSS = xploss.CrossEntropyLoss(reduction="sum")


@pytest.mark.parametrize("length", [1000, 32000])
def test_cross_entropy_and_its_gradient_read_each_row_twice(length):
    source = kernel_source(LOSS, np.zeros((2, length), "f"), np.zeros(2, int))
    assert source.count("// Pass ") == 2


ROWS = {
    # The maximum rises at every step, so a rounding in each rescaling would add up.
    "slow-ramp": lambda n: np.arange(n) * 2.0**-27,
    "ramp": lambda n: np.arange(n) * (3.0 / n),
    "steep-ramp": lambda n: np.arange(n) * (70.0 / n) - 70,
    "falling": lambda n: np.arange(n) * (-3.0 / n),
    "ties": lambda n: np.arange(n) % 7 / 4,
    "confident": lambda n: np.where(np.arange(n) == n - 1, 0, -40 - np.arange(n) % 5),
    "ruled-out": lambda n: np.where(np.arange(n) < n - 50, -np.inf, np.arange(n) % 3),
}


@pytest.mark.matrix(unless=lambda length, row, **_: length == 2048 or row == "slow-ramp")
@pytest.mark.parametrize("length", [2048, 2**20])
@pytest.mark.parametrize("row", ROWS)
def test_hard_rows_meet_the_contract(xp, dtype, row, length):
    """The label is the last class."""
    # Few distinct numbers keep mpmath quick, and they still rise at each step of each thread.
    logits = np.repeat(ROWS[row](2048), length // 2048).astype(dtype)
    if row == "confident":
        logits[:-1][logits[:-1] == 0] = -40
    value, grad = xp.run(LOSS, "value_and_grad", logits, np.array(length - 1))

    with mpmath.workprec(200):
        numbers, first, counts = np.unique(logits[:-1], return_index=True, return_counts=True)
        others = [mpmath.exp(mpmath.mpf(float(x)) - float(logits[-1])) for x in numbers]
        rest = mpmath.fdot(others, counts.tolist())
        want = float(mpmath.log1p(rest))
        p, complement = np.array([float(e / (1 + rest)) for e in others]), float(rest / (1 + rest))
    sizes, eps = np.abs(np.nan_to_num(numbers.astype(float), neginf=0)), np.finfo(dtype).eps
    pull = (counts * p) @ sizes + complement * abs(logits[-1])
    assert abs(value - want) <= 8 * eps * (want + pull)
    assert abs(grad[-1] + complement) <= 8 * eps * (complement + (1 - complement) * pull)
    spread = (counts * p) @ sizes + (1 - complement) * abs(logits[-1]) + (1 - 2 * p) * sizes
    assert (np.abs(grad[first] - p) <= 8 * eps * p * (1 + spread)).all()


@pytest.mark.parametrize("length", [70, 2100])
def test_infinities_and_nan_give_what_two_passes_give(xp, length):
    logits = normal(7, length)
    logits[0, 5] = logits[1, [5, 66]] = logits[2, 9] = np.inf
    logits[3] = logits[4, 6:] = logits[5, 5] = -np.inf
    logits[6, 40] = np.nan
    loss, labels = LOSS.replace(reduction="none"), np.full(7, 5)
    got = xp.run(loss, "value_and_grad", logits, labels)
    assert_close(got, loss.value_and_grad(logits, labels))


def fraction_of_exp(xp, x):
    """The arithmetic of the softmax's own tail, with no softmax meant."""
    terms = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return terms - xp.floor(terms)


@pytest.mark.parametrize(
    ("term", "online"),
    [(fraction_of_exp, False), (lambda xp, x: log_softmax(xp, x / 3), True)],
    ids=["lookalike", "softmax"],
)
def test_only_the_named_softmax_is_replaced(xp, term, online):
    class Own(xploss.Rowwise):
        def formula(self, xp, pred, target):
            return row_sum(xp, term(xp, pred))

        def derivative(self, xp, pred, target):
            return target

    pred = np.full((1, 300), -51.0, "f")
    pred[0, :2] = 0, -1e-9  # whose exponential rounds to 1, though it is not the maximum
    loss, target = Own(reduction="none"), np.ones_like(pred)
    assert ("= OnlineSoftmax<" in kernel_source(loss, pred, target)) == online
    got = xp.run(loss, "__call__", pred, target)
    np.testing.assert_allclose(got, loss(pred, target), rtol=1e-6)
