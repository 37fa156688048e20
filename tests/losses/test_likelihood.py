"""Zero targets, infinite logarithms, floors and domains of the likelihoods."""

import numpy as np
import pytest
import torch
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import poisson

import xploss


def at(xp, loss, *inputs, wrt=None):
    """Each unit's value and the gradient."""
    arrays = [np.array(x, "float32") for x in inputs]
    return xp.run(loss.replace(reduction="none"), "value_and_grad", *arrays, wrt=wrt)


@pytest.mark.parametrize(
    ("loss", "value", "grad"),
    [
        (xploss.PoissonNLLLoss(), [0, inf, inf, inf], [0, inf, -2, inf]),
        (xploss.PoissonNLLLoss(full=True), [0, inf, inf, inf], [0, inf, -2, inf]),
        (xploss.TweedieLoss(0), [0, inf, 2, inf], [0, inf, 0, inf]),
        (xploss.TweedieLoss(1), [0, inf, inf, inf], [0, inf, -2, inf]),
        (xploss.TweedieLoss(1.2), [0, inf, inf, inf], [0, inf, -inf, inf]),
        (xploss.KLDivLoss(), [0, 0, inf, -inf], [0, 0, -2, -2]),
    ],
    ids=lambda x: str(x) if isinstance(x, xploss.Loss) else "",
)
def test_infinite_predictions_give_the_limit(xp, loss, value, grad):
    assert_array_equal(at(xp, loss, [-inf, inf, -inf, inf], [0, 0, 2, 2]), [value, grad])


@pytest.mark.parametrize(("power", "value", "grad"), [(2, inf, 1), (3, 0.25, 0)])
def test_infinite_predictions_of_positive_targets(xp, power, value, grad):
    got = at(xp, xploss.TweedieLoss(power), [-inf, inf], [2, 2])
    assert_allclose(got, [[inf, value], [-inf, grad]], rtol=1e-6)


@pytest.mark.parametrize("power", [-1, 0, 0.5, 1, 1.001, 1.5, 1.999, 2, 3])
def test_tweedie_is_flat_at_a_perfect_fit(xp, power):
    value, grads = at(xp, xploss.TweedieLoss(power), [0], [1], wrt=("pred", "target"))
    assert_array_equal([value, *grads], 0)


@pytest.mark.parametrize(
    ("power", "target", "value", "slope"),
    [
        (-1, -3, 11 / 6, -0.5),
        (0, -3, 8, -4),
        (0.5, 0, 2 / 3, -2),
        (1, 0, 1, -inf),
        (1.5, 0, 2, -inf),
    ],
)
def test_tweedie_with_a_target_that_has_no_logarithm(xp, power, target, value, slope):
    got = at(xp, xploss.TweedieLoss(power), [0], [target], wrt="target")
    assert_allclose(got, [[value], [slope]], rtol=1e-6)


@pytest.mark.parametrize(("limit", "step"), [(1, 1e-9), (1, -1e-9), (2, 1e-9), (2, -1e-9)])
def test_tweedie_is_continuous_in_the_power(limit, step):
    inputs = np.array([-6, 0.5, 7.0]), np.full(3, 2.0)
    beside, on = (xploss.TweedieLoss(p, reduction="none") for p in (limit + step, limit))
    assert_allclose(beside(*inputs), on(*inputs), rtol=2e-8)


def test_terms_that_overflow_alone(xp):
    x, t = 89, 2.0**127
    got = at(xp, xploss.GeneralizedKLLoss(), [[x]], [[t]])
    assert_allclose(got[0], t * (np.log(t) - x - 1) + np.exp(x), rtol=1e-4)
    assert_allclose(got[1], np.exp(x) - t, rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (xploss.TweedieLoss(0.5), -1.0),
        (xploss.TweedieLoss(2), 0.0),
        (xploss.GammaLoss(), 0.0),
        (xploss.PoissonNLLLoss(), -1.0),
        (xploss.KLDivLoss(), -1.0),
    ],
    ids=str,
)
def test_target_outside_the_domain(xp, loss, target):
    if xp.raises_on_bad_values:
        with pytest.raises(ValueError, match="target holds"):
            at(xp, loss, [0], [target])
    else:
        assert np.isnan(at(xp, loss, [0], [target])).all()


@pytest.mark.parametrize(("power", "error"), [(nan, ValueError), ("1.5", TypeError)])
def test_power_must_be_a_finite_number(power, error):
    with pytest.raises(error, match="TweedieLoss: power"):
        xploss.TweedieLoss(power)


def test_poisson_rate_at_the_ends_of_its_range(xp):
    got = at(xp, xploss.PoissonNLLLoss(log_input=False, eps=0), [0, 0, inf, -1], [0, 2, 2, 2])
    assert_array_equal(got, [[0, inf, inf, nan], [1, -inf, 1, nan]])


def test_stirling_term_starts_above_one(xp):
    value, _ = at(xp, xploss.PoissonNLLLoss(full=True), [0, 0], [1, 1 + 2**-23])
    assert_allclose(value, [1, np.log(2 * np.pi) / 2], rtol=1e-6)


def test_kl_divergence_of_logarithms_at_their_extremes(xp):
    loss = xploss.KLDivLoss(log_target=True)
    value, grad = at(xp, loss, [-inf, 0, -inf, 200], [-inf, -inf, -300, 200])
    assert_array_equal([value, grad], [[0, 0, inf, 0], [0, 0, 0, -inf]])


def test_variance_floor_acts_as_in_torch(xp):
    inputs = [[1.0, 2.0, 3.0], [0.0, 0.0, 0.0], [0.0, 0.25, 0.5]]
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    want = torch.nn.GaussianNLLLoss(eps=0.25, reduction="none")(*tensors)
    value, grads = at(xp, xploss.GaussianNLLLoss(eps=0.25), *inputs, wrt=("pred", "target", "var"))
    assert_allclose(value, want.detach(), rtol=1e-6)
    assert_allclose(grads, np.array(torch.autograd.grad(want.sum(), tensors)), rtol=1e-6)


def test_variance_may_be_a_number():
    assert xploss.GaussianNLLLoss()([2.0, 4.0], [0.0, 0.0], var=1.0) == 5


def test_the_exact_poisson_is_the_limit_of_the_negative_binomial():
    counts, log_mean = np.array([0, 1, 2, 7, 300.0]), np.array([0.5, -1, 1, 2, 5.5])
    got = xploss.PoissonNLLLoss(full="exact", reduction="none")(log_mean, counts)
    np.testing.assert_allclose(got, -poisson.logpmf(counts, np.exp(log_mean)), rtol=1e-12)
    raw = np.column_stack([log_mean, np.full(5, 60)])
    limit = xploss.NegativeBinomialNLLLoss(reduction="none")(raw, counts)
    np.testing.assert_allclose(got, limit, rtol=1e-12)
