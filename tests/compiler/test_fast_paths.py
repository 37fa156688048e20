"""A kernel's shortcut for ordinary numbers changes no bit, up to its bounds and beyond them."""

import itertools
from unittest import mock

import numpy as np
import pytest

import xploss
from tests.cases import CASES, FIRST_CASES, over
from xploss import _cache
from xploss._kernels.cpu import frame

EDGES = [0, 1e-45, 1e-38, 1e-20, 0.5, 1, 27.9, 28, 28.1, 90, 65535, 65536, 65537, 1e20, 3e38]
LANES = 32


def results_and_shortcuts(loss, inputs, find):
    found = []

    def spy(*arguments):
        found.append(find(*arguments))
        return found[-1]

    _cache.clear()
    with mock.patch.object(frame, "find_fast_path", spy):
        results = loss.value_and_grad(*inputs)
    return results, [x for x in found if x]


def assert_same_bits(loss, inputs):
    got, shortcuts = results_and_shortcuts(loss, inputs, frame.find_fast_path)
    if shortcuts:
        want, _ = results_and_shortcuts(loss, inputs, lambda *_: None)
        _cache.clear()
        for x, y in zip(got, want, strict=True):
            np.testing.assert_array_equal(x, y)
    return shortcuts


def at_the_edges(loss, dtype):
    """Each pair of edges fills whole vectors, since one unusual lane rules the shortcut out."""
    edges = np.array([*EDGES, np.inf, *np.negative(EDGES), -np.inf, np.nan], dtype)
    domains = {item.name: item.domain for item in loss.inputs} | loss.domains()
    inside = [
        edges if (outside := domain.outside(edges)) is None else edges[~outside]
        for domain in domains.values()
    ]
    pairs = np.array([*itertools.product(*inside)], dtype)
    return [np.repeat(x, 4 * LANES).reshape(len(pairs), -1) for x in pairs.T]


def is_of_two_arrays(case):
    plain = (
        all(np.ndim(x) == 0 for x in case.loss._parameters)
        and case.can("derive")
        and getattr(case.loss, "axis", -1) == -1
    )
    pair = len(case.loss.inputs) == 2 and not (case.labels or case.has_components)
    return (
        plain
        and pair
        and isinstance(case.loss, xploss.Pointwise | xploss.Rowwise)
        and not case.loss.inputs[1].per_row
    )


@pytest.mark.matrix
@over(case for case in CASES if case in FIRST_CASES and is_of_two_arrays(case))
def test_the_same_bits_in_every_loss(case, dtype):
    loss = case.loss.replace(reduction="none")
    if not assert_same_bits(loss, at_the_edges(loss, dtype)):
        pytest.skip("its kernel has no shortcut")


@pytest.mark.parametrize("name", ["PoissonNLLLoss", "GammaLoss", "TweedieLoss", "MarginLoss"])
def test_guarded_formulas_have_a_shortcut_with_the_same_bits(name):
    loss = getattr(xploss, name)(reduction="none")
    assert assert_same_bits(loss, at_the_edges(loss, "float32"))


def test_a_guard_that_ordinary_numbers_can_reach_stays():
    class Guarded(xploss.Pointwise):
        def formula(self, xp, pred, target):
            for _ in range(3):  # guards that go, so that a shortcut pays
                pred = xploss.special.times(xp, target, pred)
            return xp.where(
                xp.isinf(pred * 1e30), -1.0, xp.where(xp.isnan(pred / target), -2.0, pred)
            )

    loss = Guarded(reduction="none")
    assert assert_same_bits(loss, at_the_edges(loss, "float32"))
    assert loss(np.full(64, 60000, "f"), np.full(64, 60000, "f"))[0] == -1
    assert loss(np.ones(64, "f"), np.zeros(64, "f"))[0] == -2
