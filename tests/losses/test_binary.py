"""The binary losses at their floors and at infinity."""

import numpy as np
import pytest
from numpy import inf

import xploss
from tests.support.compare import assert_close

INFINITE = np.float32([inf, -inf, inf, -inf]), np.float32([1, 0, 0, 1])


def test_bce_floors(xp):
    loss = xploss.BCELoss(reduction="none")
    inputs = np.float32([0, 1, 0, 1]), np.float32([0, 1, 1, 0])
    value, (grad, by_target) = xp.run(loss, "value_and_grad", *inputs, wrt=("pred", "target"))
    assert value.tolist() == [0, 0, 100, 100]
    assert by_target.tolist() == [100, -100, 100, -100]
    assert_close(grad, np.array([0, 0, -1e12, 1e12]), ulps=2)


def test_bce_of_a_prediction_that_is_no_probability_is_nan(xp):
    inputs = np.float32([-0.1, 1.1]), np.float32([0, 1])
    assert np.isnan(xp.run(xploss.BCELoss(reduction="none"), "value_and_grad", *inputs)).all()


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_at_infinite_logits(xp, gamma):
    loss = xploss.BinaryFocalLoss(gamma, alpha=0.25, reduction="none")
    grad, hessian = xp.run(loss, "grad_and_hessian", *INFINITE)
    assert xp.run(loss, "__call__", *INFINITE).tolist() == [0, 0, inf, inf]
    assert (grad.tolist(), hessian.tolist()) == ([0, 0, 0.75, -0.25], [0, 0, 0, 0])
    assert xp.run(loss, "grad", *INFINITE, wrt="target")[2:].tolist() == [-inf, (gamma - 1) * inf]


def test_focal_with_a_target_that_overshoots(xp):
    loss, pred = xploss.BinaryFocalLoss(0.5, reduction="none"), np.float32([-3, 16, 30])
    got = xp.run(loss, "value_and_grad", pred, np.full(3, 1 + 2.0**-22, "float32"))
    np.testing.assert_array_equal(got, xp.run(loss, "value_and_grad", pred, np.ones(3, "float32")))


def test_focal_curvature_outlives_the_exponential(xp):
    loss = xploss.BinaryFocalLoss(reduction="sum")
    _, hessian = xp.run(loss, "grad_and_hessian", np.float32([90]), np.float32([0]))
    assert_close(hessian, np.array([-175 * np.exp(-90)]))


def test_multi_label_ignores_a_class_of_weight_zero(xp):
    loss = xploss.MultiLabelSoftMarginLoss([1, 2, 0, 0])
    value, grad = xp.run(loss, "value_and_grad", *INFINITE)
    assert (value, grad.tolist()) == (0, [0, 0, 0, 0])


def test_multi_label_mean_does_not_overflow(xp):
    inputs = np.full(4, 2.0**127, "float32"), np.zeros(4, "float32")
    assert xp.run(xploss.MultiLabelSoftMarginLoss(), "__call__", *inputs) == 2.0**127
