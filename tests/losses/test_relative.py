"""Zeros, infinities, masks and weights in the relative and pooled losses."""

import jax
import numpy as np
import pytest
import torch
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import xploss


def floats(*arrays):
    return [np.array(x, "float32") for x in arrays]


def test_mape_at_a_perfect_fit_and_at_a_target_of_zero(xp):
    loss, inputs = xploss.MAPELoss(reduction="none"), floats([-2, 0, -1, inf], [-2, 0, 0, 2])
    value, grads = xp.run(loss, "value_and_grad", *inputs, wrt=("pred", "target"))
    assert_array_equal(value, [0, 0, inf, inf])
    assert_array_equal(grads[0], [0, 0, -inf, 0.5])
    assert_array_equal(grads[1][:2], 0)


def test_msle_at_the_ends_of_its_range(xp):
    inputs = floats([0, 3e-15, inf, -1], [0, 1e-15, 1, 0])
    value, grad = xp.run(xploss.MSLELoss(reduction="none"), "value_and_grad", *inputs)
    assert_allclose(value, [0, 4e-30, inf, nan], rtol=1e-6)
    assert_allclose(grad, [0, 4e-15, 0, nan], rtol=1e-6)


@pytest.mark.parametrize("size", [1e-37, 1, 4e37])
def test_rmse_pools_every_axis_at_any_scale(xp, size):
    errors = np.array([[1, -7], [5, 5]])
    value, grad = xp.run(xploss.RMSELoss(), "value_and_grad", *floats(size * errors, 0 * errors))
    assert_allclose(value, 5 * size, rtol=1e-6)
    assert_allclose(grad, errors / 20, rtol=1e-6)


def test_rmse_at_a_perfect_fit_and_an_infinite_error(xp):
    loss, (same, far) = xploss.RMSELoss(), floats([1, 2], [1, inf])
    assert xp.run(loss, "__call__", same, same) == 0
    assert_array_equal(xp.run(loss, "grad_and_hessian", same, same), 0)
    value, grad = xp.run(loss, "value_and_grad", far, same)
    assert_allclose([value, *grad], [inf, 0, 0.5**0.5], rtol=1e-6)


def test_rmse_weights_are_repeats_inside_the_root(xp):
    loss, weight = xploss.RMSELoss(), np.array([2, 0, 1, 0], "float32")
    pred, target = floats([[1e-30, 2e-30], [nan, inf], [3e-30, 0], [3e38, 1]], np.zeros((4, 2)))
    value, grad = xp.run(loss, "value_and_grad", pred, target, sample_weight=weight)
    want, repeated = loss.value_and_grad(pred[[0, 0, 2]], target[:3])
    assert_allclose(value, want, rtol=1e-6)
    assert_allclose(grad, [2 * repeated[0], [0, 0], repeated[2], [0, 0]], rtol=1e-6)


def test_rmse_hessian_with_weights():
    rng = np.random.default_rng(0)
    pred, target, vector, weight = torch.tensor(rng.uniform(0.1, 2, (4, 5)))
    hessian = torch.func.hessian(lambda x: (weight @ (x - target) ** 2 / weight.sum()).sqrt())(pred)
    loss = xploss.RMSELoss()
    assert_allclose(loss.grad_and_hessian(pred, target, sample_weight=weight)[1], hessian.diag())
    assert_allclose(loss.hvp(pred, target, vector=vector, sample_weight=weight), hessian @ vector)


def test_rmse_has_the_true_derivative_for_a_weight_of_zero():
    pred, target, weight = map(jax.numpy.array, floats([2, 6], [0, 0], [1, 0]))
    grad = jax.grad(lambda w: xploss.RMSELoss()(pred, target, sample_weight=w))(weight)
    assert_allclose(grad, [0, (36 - 4) / (2 * 2)], atol=1e-6)


def test_scale_invariant_loss_leaves_out_masked_elements(xp):
    loss = xploss.ScaleInvariantLogLoss()
    pred, target = floats([[2, nan, 5], [1, 1, 1]], [[1, 0, 3], [0, 0, 0]])
    value, grad = xp.run(loss, "value_and_grad", pred, target, where=target > 0)
    want, kept = loss.value_and_grad(pred[:1, ::2], target[:1, ::2])
    assert_allclose(value, want, rtol=1e-6)
    assert_allclose(grad, [[kept[0, 0], 0, kept[0, 1]], [0, 0, 0]], rtol=1e-6)


def test_scale_invariant_loss_at_the_ends_of_its_range(xp):
    inputs = floats([[2, 3], [3e38, 3e38], [inf, 1], [0, 1]], [[2, 3], [3e-38] * 2, [1, 1], [1, 1]])
    value, grad = xp.run(xploss.ScaleInvariantLogLoss(reduction="none"), "value_and_grad", *inputs)
    assert grad[2].tolist() == [0, -inf]
    assert_allclose(value, [0, np.log(1e76) ** 2 / 2, inf, nan], rtol=1e-6)


@pytest.mark.parametrize("loss", [xploss.RMSELoss(axis=1), xploss.ScaleInvariantLogLoss()], ids=str)
def test_autodiff_through_a_unit_with_nothing_left(loss):
    pred, target = torch.tensor([[[2.0, 3.0], [nan, 1.0]], [[1.0, 1.0], [1.0, 1.0]]])
    where = torch.tensor([[True, True], [False, False]])
    hessian = torch.func.jacrev(torch.func.grad(lambda x: loss(x, target, where=where)))(pred)
    assert hessian.isfinite().all()
    assert (hessian[1] == 0).all()
