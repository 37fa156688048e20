"""The losses of distributions and of censored times: their limits, and their peers."""

import functools

import mpmath
import numpy as np
import pytest
import torch
from numpy import inf
from numpy.testing import assert_allclose
from scipy import stats

import xploss
from tests.cases import censored, distributions
from tests.losses.test_derivatives import Model
from tests.support.case import Case
from tests.support.oracle import Oracle
from tests.support.sweep import outputs_of, vector_for

SIZES = [4.0, 9.3, 14.1, 20.7, 33.3]
TOWARD_A_LIMIT = [
    (
        Case(xploss.StudentTNLLLoss(), distributions.student, "limit"),
        [[[mean, 0.3, size] for size in SIZES] for mean in (0.1, 1.7, -9.0)],
        [[0.25] * 5] * 3,
    ),
    (
        Case(xploss.NegativeBinomialNLLLoss(), distributions.negative_binomial, "limit"),
        # Below μ / r = 1e-18, its square is out of float32's range in the derivatives for r.
        [[[mean, size] for size in SIZES] for mean in (-7.1, 0.1, 1.3, 3.1)],
        [[count] * 5 for count in (0, 0, 7, 2)],
    ),
]


@pytest.mark.matrix(unless=lambda xp, **_: xp.name == "numpy")
@pytest.mark.parametrize("limit", TOWARD_A_LIMIT, ids=["normal", "poisson"])
def test_the_way_to_a_limit_keeps_its_digits(xp, limit, dtype):
    """To 8 (1 + κ) eps, though the textbook's terms are up to 1e16 times as large."""
    case, *inputs = limit
    inputs = [np.array(x, "float32").astype(dtype) for x in inputs]
    case = Case(case.loss, case.reference, case.variant, shape=inputs[0].shape)
    oracle = Oracle(case, inputs, vector_for(inputs[0]))
    for name, got in outputs_of(xp, case, inputs):
        if name != "target":
            oracle.assert_within_contract(name, got)


@pytest.mark.parametrize("size", [100.0, 1e30, inf])
def test_beyond_the_range_of_exp_lies_the_limit(size, dtype):
    y = np.array([0, 3, 11], dtype)
    with xploss.use_kernels(False):
        t = xploss.StudentTNLLLoss(reduction="none")(np.array([[1, 0, size]] * 3, dtype), y)
        counts = xploss.NegativeBinomialNLLLoss(reduction="none")(
            np.array([[1, size]] * 3, dtype), y
        )
    rtol = 16 * np.finfo(dtype).eps
    assert_allclose(t, -stats.norm.logpdf(y, 1), rtol)
    assert_allclose(counts, -stats.poisson.logpmf(y.astype(int), np.e), rtol)


def exact_aft(name, scale, lower, upper):
    """The loss as a function of the prediction, for any kind of censoring."""

    def loss(x):
        a, b = ((mpmath.log(t) - x) / scale for t in (lower, upper))
        if name == "normal" and a + b < 0:
            a, b = -b, -a
        survival = censored.SURVIVAL[name]
        if lower == upper:
            density = {
                "normal": mpmath.npdf(a),
                "logistic": mpmath.exp(a) / (1 + mpmath.exp(a)) ** 2,
                "extreme": mpmath.exp(a - mpmath.exp(a)),
            }
            return -mpmath.log(density[name] / scale / lower)
        return -mpmath.log((1 if a == -inf else survival(a)) - (0 if b == inf else survival(b)))

    return loss


BOUNDS = [(2, 2), (2, inf), (0, 2), (2, 2 + 2**-17), (2, 2.125), (0.5, 40), (0, inf)]


@functools.cache
def exact_derivatives(name, rows):
    with mpmath.workprec(400):
        exact = [(exact_aft(name, mpmath.mpf(0.75), *row[1:]), row[0]) for row in rows]
        return np.array([[*mpmath.diffs(f, x, 3, h=2.0**-100)] for f, x in exact], float).T


@pytest.mark.matrix(unless=lambda xp, **_: xp.name == "numpy")
@pytest.mark.parametrize("name", censored.SURVIVAL)
def test_every_kind_of_censoring_far_into_both_tails(xp, name, dtype):
    rows = tuple((x, *bounds) for x in (-40, -7, -1, 0.25, 3, 9, 45) for bounds in BOUNDS)
    inputs = np.array(rows, dtype).T
    loss = xploss.AFTLoss(name, 0.75, reduction="none")
    got = xp.run(loss, "__call__", *inputs), *xp.run(loss, "grad_and_hessian", *inputs)
    want, info = exact_derivatives(name, rows), np.finfo(dtype)
    for order, x in enumerate(got):
        # The error that rounding the prediction or the bound's logarithm would make, and for an
        # interval that of the two probabilities whose difference it is.
        scale = abs(want[order]) + abs(want[order + 1]) * (1 + abs(inputs[0]))
        scale *= np.where(inputs[2] == 2.125, 16, 1)
        excess = abs(x - want[order]) - 8 * info.eps * scale - info.tiny
        assert [rows[i] for i in np.flatnonzero(~(excess <= 0))] == [], order


@pytest.mark.parametrize("name", censored.SURVIVAL)
def test_autodiff_of_the_formula_survives_open_bounds(name):
    """An exported model has no closed form, and neither has any second derivative by autodiff."""
    loss, (lower, upper) = xploss.AFTLoss(name, reduction="sum"), np.array(BOUNDS).T
    pred = torch.linspace(-1, 2, len(lower), dtype=torch.float64, requires_grad=True)
    with xploss.use_kernels(False):
        want = loss.grad_and_hessian(pred.detach().numpy(), lower, upper)
        bounds = torch.tensor(lower), torch.tensor(upper)
        exported = torch.export.export(Model(loss), (pred, *bounds)).module()
        for function in (loss, exported):
            (grad,) = torch.autograd.grad(function(pred, *bounds), pred, create_graph=True)
            (hessian,) = torch.autograd.grad(grad.sum(), pred)
            assert_allclose([grad.detach().numpy(), hessian.numpy()], want, 1e-8, 1e-12)


def test_bounds_in_the_wrong_order_give_nan(xp):
    inputs = np.float32([[0, 0], [3, inf], [2, inf]])
    assert np.isnan(xp.run(xploss.AFTLoss(reduction="none"), "value_and_grad", *inputs)).all()


@pytest.mark.parametrize("name", censored.SURVIVAL)
def test_aft_is_xgboosts(name):
    xgboost = pytest.importorskip("xgboost")
    lower, upper = np.delete(BOUNDS, 3, axis=0).T  # XGBoost's float32 cannot resolve that one
    pred = np.linspace(-0.5, 2, len(lower))
    data = xgboost.DMatrix(
        pred[:, None], base_margin=pred, label_lower_bound=lower, label_upper_bound=upper
    )
    settings = {"aft_loss_distribution": name, "aft_loss_distribution_scale": 1.3}
    params, log = {"objective": "survival:aft", "eval_metric": "aft-nloglik", **settings}, {}
    model = xgboost.train(params, data, 1, evals=[(data, "data")], evals_result=log)
    pred, (want,) = model.predict(data, output_margin=True), log["data"]["aft-nloglik"]
    with xploss.use_kernels(False):
        assert xploss.AFTLoss(**settings)(pred, lower, upper) == pytest.approx(want, 1e-6)


def test_the_expectile_loss_is_xgboosts():
    assert xploss.ExpectileLoss(0.75)([0, 0, 2.0], [1, -2, 0.5]) == pytest.approx(0.770833333333)


@pytest.mark.parametrize("label", [-1, 3, 0.5])
def test_an_ordinal_label_lies_between_0_and_the_number_of_logits(label):
    with pytest.raises(ValueError, match=r"3 classes have whole-number labels in \[0, 3\)"):
        xploss.OrdinalLoss()(np.zeros((2, 2)), [2, label])


def test_the_ordinal_loss_is_the_likelihood_that_its_link_gives():
    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), np.arange(4)
    want = -np.log(np.diag(xploss.OrdinalLoss().inverse_link(np, logits)))
    assert_allclose(xploss.OrdinalLoss(reduction="none", axis=0)(logits.T, labels), want)


def test_the_links_give_the_parameters():
    raw = np.log([[1.0, 2.0, 3.0]])
    assert_allclose(xploss.StudentTNLLLoss().inverse_link(np, raw), [[0, 2, 3]])
    assert_allclose(xploss.NegativeBinomialNLLLoss().inverse_link(np, raw[:, :2]), [[1, 2]])


@pytest.mark.parametrize("count", [0, 2, 1000])
def test_a_count_likelihood_where_both_outputs_are_extreme(xp, count):
    logs = [-200, -90, -50, -41, 2, 25, 41, 50, 60]
    pred = np.array([[mean, size] for mean in logs for size in logs], "float32")
    loss, target = xploss.NegativeBinomialNLLLoss(reduction="none"), np.full(len(pred), count, "f")
    value, grad = xp.run(loss, "value_and_grad", pred, target)

    def exact(mean, size):
        mean, r = mpmath.exp(mean), mpmath.exp(size)
        rise, gammas = mpmath.log1p(mean / r), mpmath.loggamma(r) - mpmath.loggamma(count + r)
        value = r * rise + count * mpmath.log1p(r / mean) + gammas + mpmath.loggamma(count + 1)
        pull = r * (mean - count) / (r + mean)
        return value, pull, r * (rise + mpmath.psi(0, r) - mpmath.psi(0, count + r)) - pull

    with mpmath.workdps(150):
        want = np.array([exact(*map(mpmath.mpf, row)) for row in pred.tolist()], float)
    assert_allclose(value, want[:, 0], rtol=1e-3, atol=1e-30)
    floor = 1e-6 * np.maximum(abs(want[:, 1:2]), 1)  # the terms that cancel in the slope for r
    assert_allclose(grad / floor, want[:, 1:] / floor, rtol=1e-3, atol=1)


def test_students_t_with_almost_no_degrees_of_freedom(xp):
    """The density tends to ν / 2|z|, and to √ν / 2 at the location."""
    pred, loss = np.array([[0, 0, -60]] * 2, "float32"), xploss.StudentTNLLLoss(reduction="none")
    value = xp.run(loss, "__call__", pred, np.array([0, 3], "float32"))
    assert_allclose(value, [30 + np.log(2), 60 + np.log(6)], rtol=1e-6)
