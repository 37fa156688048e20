"""The special functions and their derivatives against mpmath, to 8 (1 + κ) eps."""

import functools

import jax
import mpmath
import numpy as np
import pytest
import torch
from numpy import inf, nan

import xploss
from xploss import special


def log_ndtr(x):
    return mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x))


def of_log_ndtr(x):
    ratio = mpmath.npdf(x) / mpmath.ncdf(x)
    bend = -ratio * (x + ratio)
    return log_ndtr(x), ratio, bend, -bend * (x + 2 * ratio) - ratio


def of_erf(x, sign=1):
    slope = sign * 2 / mpmath.sqrt(mpmath.pi) * mpmath.exp(-x * x)
    return (
        (mpmath.erf if sign == 1 else mpmath.erfc)(x),
        slope,
        -2 * x * slope,
        (4 * x * x - 2) * slope,
    )


def polygammas(x, orders):
    def at(n):
        if x > 0:
            return mpmath.psi(n, x)
        cot = mpmath.cot(mpmath.pi * x)  # by reflection, since mpmath's own steps up from x
        pole = (cot, -(1 + cot**2), 2 * cot * (1 + cot**2), -2 * (1 + cot**2) * (1 + 3 * cot**2))[n]
        return (-1) ** n * mpmath.psi(n, 1 - x) - mpmath.pi ** (n + 1) * pole

    return [at(n) for n in orders]


# Each gives the function and its first three derivatives.
EXACT = {
    "lgamma": lambda x: [mpmath.loggamma(x).real, *polygammas(x, range(3))],
    "digamma": lambda x: polygammas(x, range(4)),
    "erf": of_erf,
    "erfc": lambda x: of_erf(x, -1),
    "log_ndtr": of_log_ndtr,
}
every_function = pytest.mark.parametrize("name", EXACT)


@functools.cache
def as_loss(name):
    def formula(self, xp, pred, target):
        return getattr(special, name)(xp, pred)

    base = xploss.Rowwise if name == "logsumexp" else xploss.Pointwise
    return type(name, (base,), {"formula": formula})(reduction="none")


@functools.cache
def points_and_results(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    marks = np.array([0.5, 1, 1.4616321, 2, 3, 7, 8])
    beside = marks[:, None] * (1 + np.array([-1e-3, -info.eps, 0, info.eps, 1e-3]))
    sizes = [rng.uniform(0, 3, 40), rng.uniform(3, 40, 20), 2 ** rng.uniform(-30, 20, 25)]
    x = np.concatenate([beside.ravel(), *sizes, [info.tiny, 1e-18, 1e18]]).astype(dtype)
    x = np.concatenate([x, -x[x % 1 != 0] if "gamma" in name else [0, *-x]]).astype(dtype)
    with mpmath.workprec(400 if name == "log_ndtr" else 120):
        return x, np.array([[float(y) for y in EXACT[name](mpmath.mpf(float(v)))] for v in x]).T


def errors(name, dtype, order, got):
    """In units of (1 + κ) eps, for the results that the dtype can hold."""
    (x, exact), info = points_and_results(name, dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        scale = abs(exact[order]) + abs(x * exact[order + 1])
        error = abs(got - exact[order]) / (scale * float(info.eps) + float(info.tiny))
    return error[abs(exact[order]) < info.max]


@every_function
def test_the_function_and_its_derivative(xp, name, dtype):
    x, _ = points_and_results(name, dtype)
    for order, got in enumerate(xp.run(as_loss(name), "value_and_grad", x, x)):
        assert got.dtype == dtype
        assert errors(name, dtype, order, got).max() <= 8, order


@every_function
def test_second_derivatives_by_rule_and_by_autodiff(name):
    x, (_, _, want, _) = points_and_results(name, "float64")
    x, want = x[(abs(x) > 1e-9) | (x == 0)], want[(abs(x) > 1e-9) | (x == 0)]
    with xploss.use_kernels(False):
        results = [as_loss(name).grad_and_hessian(x, x)[1]]
    tensor = torch.tensor(x, requires_grad=True)
    value = getattr(special, name)(torch, tensor).sum()
    (slope,) = torch.autograd.grad(value, tensor, create_graph=True)
    results.append(torch.autograd.grad(slope.sum(), tensor)[0])
    with jax.enable_x64():
        function = functools.partial(getattr(special, name), jax.numpy)
        results.append(jax.jit(jax.vmap(jax.grad(jax.grad(function))))(x))
    for got in results:
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize(
    ("name", "x", "want"),
    [
        ("lgamma", [1, 2, 0, -3, inf, nan], [0, 0, inf, inf, inf, nan]),
        ("digamma", [0, inf, nan], [-inf, inf, nan]),
        ("erf", [0, inf, -inf, nan], [0, 1, -1, nan]),
        ("erfc", [0, inf, -inf, nan], [1, 0, 2, nan]),
        ("log_ndtr", [inf, -inf, nan], [0, -inf, nan]),
        ("logsumexp", [[inf, 0], [3, -inf], [-inf, -inf], [nan, 0]], [inf, 3, -inf, nan]),
    ],
)
def test_exact_values_and_limits(xp, name, x, want):
    x = np.float32(x)
    np.testing.assert_array_equal(xp.run(as_loss(name), "__call__", x, np.zeros_like(x)), want)


def test_logsumexp(xp, dtype):
    x = np.array([[0, -30, -40], [1e4, 1e4 - 1, 3], [-500, -500, -501], [0.5, -2, 1]], dtype)
    value, grad = xp.run(as_loss("logsumexp"), "value_and_grad", x, x)
    with mpmath.workprec(200):
        terms = np.array([[mpmath.exp(float(v)) for v in row] for row in x])
        want = [float(mpmath.log(total)) for total in terms.sum(axis=1)]
        shares = (terms / terms.sum(axis=1, keepdims=True)).astype(float)
    np.testing.assert_allclose(value, want, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(grad, shares, rtol=8 * np.finfo(dtype).eps)


def test_times_exp_outlives_the_exponential():
    x, y = np.float32([[1e30, 1e-30, 0, inf, inf], [-120, 120, inf, -inf, -500]])
    want = [1e30 * np.exp(-120.0), 1e-30 * np.exp(120.0), 0, 0, inf]
    np.testing.assert_allclose(special.times_exp(np, x, y), want, rtol=1e-6)
