"""Kinks, infinities and extreme settings of the losses of a residual."""

import numpy as np
import pytest
import torch
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

import xploss


def at(xp, loss, residuals):
    """The value, gradient and second derivative at each residual."""
    loss, pred = loss.replace(reduction="none"), np.array(residuals, "float32")
    inputs = pred, np.zeros_like(pred)
    return xp.run(loss, "__call__", *inputs), *xp.run(loss, "grad_and_hessian", *inputs)


def short(value):
    return type(value).__name__ if isinstance(value, xploss.Loss) else ""


@pytest.mark.parametrize(
    ("loss", "residuals", "value", "grad"),
    [
        (xploss.L1Loss(), [0], [0], [0]),
        (xploss.HuberLoss(2), [-2, 0, 2], [2, 0, 2], [-2, 0, 2]),
        (xploss.SmoothL1Loss(2), [-2, 0, 2], [1, 0, 1], [-1, 0, 1]),
        (xploss.SmoothL1Loss(0), [-2, 0, 2], [2, 0, 2], [-1, 0, 1]),
        (xploss.PseudoHuberLoss(2), [0], [0], [0]),
        (xploss.CharbonnierLoss(2), [0], [2], [0]),
        (xploss.LogCoshLoss(), [0], [0], [0]),
        (xploss.QuantileLoss(0.25), [-4, 0, 4], [1, 0, 3], [-0.25, 0, 0.75]),
        (xploss.LpLoss(0.5), [0], [0], [0]),
        (xploss.LpLoss(1), [0], [0], [0]),
        (xploss.EpsilonInsensitiveLoss(2), [-2, 0, 2], [0, 0, 0], [0, 0, 0]),
        (xploss.EpsilonInsensitiveLoss(0), [0], [0], [0]),
        (xploss.SquaredEpsilonInsensitiveLoss(2), [-2, 0, 2], [0, 0, 0], [0, 0, 0]),
        (xploss.PeriodicLoss(360), [-720, 0, 360_000], [0, 0, 0], [0, 0, 0]),
    ],
    ids=short,
)
def test_kinks_and_perfect_fits(xp, loss, residuals, value, grad):
    assert_array_equal(at(xp, loss, residuals)[:2], [value, grad])


@pytest.mark.parametrize(
    ("loss", "value", "grad", "curvature"),
    [
        (xploss.L1Loss(), inf, [-1, 1], 0),
        (xploss.HuberLoss(2), inf, [-2, 2], 0),
        (xploss.SmoothL1Loss(0), inf, [-1, 1], 0),
        (xploss.PseudoHuberLoss(2), inf, [-2, 2], 0),
        (xploss.CharbonnierLoss(), inf, [-1, 1], 0),
        (xploss.LogCoshLoss(), inf, [-1, 1], 0),
        (xploss.QuantileLoss(1), [inf, 0], [-1, 0], 0),
        (xploss.LpLoss(0.5), inf, [0, 0], 0),
        (xploss.LpLoss(1), inf, [-1, 1], 0),
        (xploss.LpLoss(2), inf, [-inf, inf], 2),
        (xploss.EpsilonInsensitiveLoss(), inf, [-1, 1], 0),
        (xploss.SquaredEpsilonInsensitiveLoss(), inf, [-inf, inf], 2),
        (xploss.PeriodicLoss(), np.nan, np.nan, np.nan),
    ],
    ids=short,
)
def test_infinite_residuals_give_the_limit(xp, loss, value, grad, curvature):
    for got, want in zip(at(xp, loss, [-inf, inf]), (value, grad, curvature), strict=True):
        assert_allclose(got, want, rtol=2e-7)


@pytest.mark.parametrize(("p", "want"), [(0.5, -inf), (1, 0), (1.5, inf), (2, 2), (3, 0)])
def test_curvature_of_a_power_at_zero(xp, p, want):
    assert at(xp, xploss.LpLoss(p), [0])[2] == want


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_of_a_parameter_stay_in_range(xp, size):
    got = at(xp, xploss.CharbonnierLoss(4 * size), [3 * size])
    assert_allclose(np.ravel(got), [5 * size, 0.6, 0.128 / size], rtol=1e-6)


def test_pseudo_huber_with_a_huge_delta_is_half_the_squared_error(xp):
    got = at(xp, xploss.PseudoHuberLoss(1e30), [2e-15])
    assert_allclose(np.ravel(got), [2e-30, 2e-15, 1], rtol=1e-6)


def test_more_turns_than_the_dtype_holds(xp):
    assert_array_equal(at(xp, xploss.PeriodicLoss(0.125), [3e38])[:2], 0)


@pytest.mark.parametrize(
    ("loss", "want"),
    [
        (xploss.HuberLoss(), 1),
        (xploss.SmoothL1Loss(2), 0.5),
        (xploss.PseudoHuberLoss(), 1),
        (xploss.CharbonnierLoss(2), 0.5),
        (xploss.LogCoshLoss(), 1),
        (xploss.LpLoss(2), 2),
        (xploss.SquaredEpsilonInsensitiveLoss(0), 2),
        (xploss.PeriodicLoss(np.pi), 4),
    ],
    ids=short,
)
def test_autodiff_sees_no_false_kink_at_a_perfect_fit(loss, want):
    one = torch.ones(1)
    assert torch.func.hessian(lambda x: loss(x, one))(one).item() == pytest.approx(want)


def test_only_a_vector_of_quantiles_shares_a_target(xp):
    pred, target = np.ones((2, 2), "float32"), np.array([5, -3], "float32")
    loss = xploss.QuantileLoss([0.25, 0.5], reduction="none")
    assert_array_equal(xp.run(loss, "__call__", pred, target), [[1, 2], [3, 2]])
    with pytest.raises(ValueError, match="must match"):
        xp.run(loss.replace(quantile=0.5), "__call__", pred, target)
