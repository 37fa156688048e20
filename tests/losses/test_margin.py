"""The margin losses on their kinks and at infinity."""

import numpy as np
import pytest
from numpy import inf

import xploss
from tests.support.compare import assert_close

# A loss, agreements, and the value and slope at each.
POINTS = [
    (xploss.SoftMarginLoss(), [-inf, 0, inf], [inf, np.log(2), 0], [-1, -0.5, 0]),
    (xploss.HingeLoss(), [-inf, 1, inf], [inf, 0, 0], [-1, 0, 0]),
    (xploss.SquaredHingeLoss(), [-inf, 1, inf], [inf, 0, 0], [-inf, 0, 0]),
    (xploss.SmoothHingeLoss(0.5), [-inf, 0.5, 1, inf], [inf, 0.25, 0, 0], [-1, -1, 0, 0]),
    (xploss.ModifiedHuberLoss(), [-inf, -1, 1, inf], [inf, 4, 0, 0], [-4, -4, 0, 0]),
    (xploss.PerceptronLoss(), [-inf, 0, inf], [inf, 0, 0], [-1, -1, 0]),
    (xploss.ExponentialLoss(), [-inf, 0, inf], [inf, 1, 0], [-inf, -1, 0]),
    (xploss.SigmoidMarginLoss(), [-inf, 0, inf], [2, 1, 0], [0, -1, 0]),
    (xploss.DWDLoss(3), [-inf, 0, 0.75, inf], [inf, 1, 0.25, 0], [-1, -1, -1, 0]),
    (xploss.WassersteinCriticLoss(), [-inf, 0, inf], [inf, 0, -inf], [-1, -1, -1]),
]


@pytest.mark.parametrize(
    ("loss", "agreements", "values", "slopes"), POINTS, ids=[type(p[0]).__name__ for p in POINTS]
)
def test_kinks_and_limits_under_each_label(xp, loss, agreements, values, slopes):
    signs = np.array([[1], [-1], [-1]], "float32")
    pred = signs * np.array(agreements, "float32")
    target = np.repeat([[1], [-1], [0]], len(agreements), axis=1)
    got = xp.run(loss.replace(reduction="none"), "value_and_grad", pred, target)
    assert_close(got, (np.tile(values, (3, 1)), signs * slopes), ulps=2)


@pytest.mark.parametrize(
    ("loss", "score", "want"),
    [
        (xploss.SoftMarginLoss(), 90, -90 * np.exp(-90)),
        (xploss.ExponentialLoss(), 90, -90 * np.exp(-90)),
        (xploss.SigmoidMarginLoss(), 45, -180 * np.exp(-90)),
        (xploss.DWDLoss(), 2.0**100, -(2.0**-102)),
    ],
)
def test_label_derivative_outlives_the_slope(xp, loss, score, want):
    inputs = np.float32([score, inf]), np.ones(2, "float32")
    got = xp.run(loss.replace(reduction="sum"), "grad", *inputs, wrt="target")
    assert_close(got, np.array([want, 0]), ulps=128)


def test_dwd_with_a_high_power_is_nearly_the_hinge(xp):
    pred, target = np.float32([-1, 0.5, 2]), np.ones(3, "float32")
    got = xp.run(xploss.DWDLoss(1000, reduction="none"), "__call__", pred, target)
    assert got.tolist() == [2, 0.5, 0]
