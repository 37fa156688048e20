"""What is particular to the losses that sort or scan."""

import math

import jax
import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar

import xploss
from tests.cases import FIRST_CASES, over
from tests.cases.ordered import CASES, cox
from tests.support.compare import assert_close


@over((x for x in CASES if x in FIRST_CASES), by_default=lambda case: case is CASES[0])
def test_autodiff_goes_on_to_the_second_order(case):
    (x, *others), loss = case.sample("float64"), case.loss.replace(reduction="sum")
    vector, tensors = np.cos(3 * x), list(map(torch.tensor, others))

    def by_torch(function):
        slope = torch.func.grad(lambda x: function(x, *tensors).sum())
        return torch.func.grad(lambda x: (slope(x) * torch.tensor(vector)).sum())(torch.tensor(x))

    want = by_torch(lambda *inputs: case.definition(loss, *inputs)).numpy()
    assert_close(by_torch(loss).numpy(), want, terms=1)
    with jax.enable_x64():
        slope = jax.grad(lambda x: loss(x, *others))
        assert_close(jax.jvp(slope, [jax.numpy.asarray(x)], [vector])[1], want, terms=1)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 384, 385, 5000])
def test_rows_of_any_length_are_ranked_with_ties_in_order(length, dtype):
    rng = np.random.default_rng(length)
    x = rng.normal(size=(2, length)) * 10.0 ** rng.integers(-30, 30, length)
    x[1] = rng.choice([-np.inf, -1, -0.0, 0.0, 1e-44, 2, np.inf], length)
    x = x.astype(dtype)
    ranks = x.argsort(stable=True).argsort()
    want = (np.sign(x) * length - (2 * ranks - length + 1)) / length**2
    assert_close(xploss.EnsembleCRPSLoss(reduction="sum").grad(x, np.zeros(2)), want, ulps=2)


def test_cox_weighs_subjects_and_means_over_events():
    (case,) = (x for x in CASES if x.variant == "efron")
    (x, time, event), loss = (x[0] for x in case.sample("float64")), xploss.CoxLoss()
    weight = np.linspace(0.5, 3, len(x))
    want = cox(loss, *map(torch.tensor, (x, time, event)), weight=torch.tensor(weight))
    want = want.numpy() / (weight @ event)
    assert_close(loss(x, time, event == 1, sample_weight=weight), want)
    value, grad = loss.value_and_grad(x, time, 0 * event)
    assert value == 0
    assert not grad.any()
    with pytest.raises(ValueError, match="event holds 2"):
        loss(x, time, 2 * event)


@pytest.mark.parametrize("kernels", [True, False])
def test_scores_far_apart_neither_overflow_nor_vanish(kernels):
    x, order = np.float32([1e4, 500, 500, -1e4]), [4, 3, 2, 1]
    with xploss.use_kernels(kernels):
        listwise = xploss.ListMLELoss().value_and_grad(x, order)
        survival = xploss.CoxLoss(reduction="sum").value_and_grad(x, order[::-1], [1] * 4)
    for got in (listwise, survival):
        assert_close(got, (math.log(2), np.array([0, -0.5, 0.5, 0])))


def test_infinite_scores_in_the_right_order_cost_nothing():
    value, grad = xploss.ListMLELoss().value_and_grad([np.inf, 0, 0, -np.inf], [3, 2, 1, 0])
    assert_close((value, grad), (math.log(2), np.array([0, -0.5, 0.5, 0])))
    assert xploss.ListMLELoss()([0, np.inf], [1, 0]) == np.inf
    assert xploss.PairwiseLogisticLoss()([0, np.inf, 1], [1, 0, 0]) == np.inf


def test_a_long_list_keeps_the_digits_of_its_gradient():
    x, y = np.random.default_rng(0).normal(size=(2, 2000)).astype("float32")
    loss = xploss.PairwiseLogisticLoss()
    assert_close(loss.grad(x, y), loss.grad(x.astype(float), y), ulps=2)
    with pytest.raises(ValueError, match="topn needs lambdaweight"):
        loss.replace(topn=3)


def test_the_tools_say_why_they_do_not_take_ctc():
    for tool in (xploss.testing.check_loss, xploss.plot):
        with pytest.raises(TypeError, match="whose inputs may differ in shape"):
            tool(xploss.CTCLoss())


LOGITS, LABELS = (
    np.random.default_rng(0).normal(size=(2, 12, 3)),
    np.arange(24).reshape(2, 12) % 5 % 3,
)


def test_lovasz_takes_the_targets_of_the_other_segmentation_losses():
    loss = xploss.LovaszSoftmaxLoss(class_weight=[1, 2, 0.5])
    want = loss.value_and_grad(LOGITS, LABELS)
    assert loss.class_axis == xploss.DiceCELoss().class_axis
    for target in LABELS[..., None], LABELS[..., None] == np.arange(3):
        assert_close(loss.value_and_grad(LOGITS, target), want)
    with pytest.raises(ValueError, match=r"target holds 0.5, but its values must be in \{0, 1\}"):
        loss(LOGITS, np.full_like(LOGITS, 0.5))
    foreground = loss.replace(class_weight=None, include_background=False)
    assert_close(
        foreground(LOGITS, LABELS), loss.replace(class_weight=[0, 1.5, 1.5])(LOGITS, LABELS)
    )


def test_lovasz_of_one_sigmoid_is_that_of_the_second_of_two_classes():
    x, mask = LOGITS[..., :1], LABELS[..., None] == 1
    two = xploss.LovaszSoftmaxLoss(include_background=False)(
        np.dstack([0 * x, x]), 1 * mask[..., 0]
    )
    assert_close(xploss.LovaszSoftmaxLoss(sigmoid=True)(x, mask), two)


def test_lovasz_of_a_batch_counts_a_weight_as_repeats():
    loss, repeated = xploss.LovaszSoftmaxLoss(batch=True), [0, 1, 1, 1]
    want = loss.replace(batch=False)(
        LOGITS[repeated].reshape(1, -1, 3), LABELS[repeated].reshape(1, -1)
    )
    assert_close(loss(LOGITS, LABELS, sample_weight=[1, 3]), want)


@pytest.mark.parametrize("times", [1e9 + np.arange(4.0), 10**9 + np.arange(4)])
@pytest.mark.parametrize("kernels", [True, False])
def test_cox_tells_apart_times_that_float32_cannot(times, kernels):
    x, events = np.float32([1, -1, 0.5, 2]), [1, 1, 0, 1]
    with xploss.use_kernels(kernels):
        assert_close(xploss.CoxLoss()(x, times, events), xploss.CoxLoss()(x, [0, 1, 2, 3], events))


@pytest.mark.parametrize("start", [1.7e9, 1_700_000_000, 1_700_000_000 * 10**9])
@pytest.mark.parametrize("jitted", [False, True])
def test_jax_without_x64_keeps_the_order_of_numpys_times(start, jitted):
    x, time, event, strata, entry = in_a_cohort(300)
    want = xploss.CoxLoss()(x, time, event, strata, entry)
    time, entry = (start + each.astype(int) for each in (time, entry))

    def value(x):
        return xploss.CoxLoss()(x, time, event, strata, list(entry))

    assert_close((jax.jit(value) if jitted else value)(jax.numpy.float32(x)), np.float32(want))


def test_missing_and_infinite_times_stay_so_in_jax():
    x, event = jax.numpy.arange(4.0), [1, 1, 1, 0]
    time, entry = 1.7e9 + np.array([1, 2, np.nan, np.inf]), 1.7e9 + np.array([-np.inf, 1.5, 0, 0])
    loss, kept = xploss.CoxLoss(), ~np.isnan(time)
    assert np.isnan(loss(x, time, event, entry=entry))
    want = loss(np.asarray(x), time, event, entry=entry, where=kept)
    assert_close(loss(x, time, event, entry=entry, where=kept), want)


def in_a_cohort(count, seed=0):
    """Scores, times with ties, events, strata of very different sizes, and entries."""
    rng = np.random.default_rng(seed)
    x, entry = rng.normal(size=count), rng.integers(0, 30, count) * (rng.random(count) < 0.7)
    time = entry + np.ceil(rng.exponential(10 * np.exp(-x / 2)))
    return x, time, rng.random(count) < 0.7, rng.geometric(0.4, count) * 1000, 1.0 * entry


@pytest.mark.parametrize("kernels", [True, False])
def test_cox_with_strata_is_the_sum_over_them(kernels):
    (x, time, event, strata, entry), loss = in_a_cohort(500), xploss.CoxLoss(reduction="sum")
    x = x + strata  # which must not matter, however far apart it sets the strata
    with xploss.use_kernels(kernels):
        for late in None, entry:
            value, grad = loss.value_and_grad(x, time, event, strata, late)
            for own in (strata == k for k in np.unique(strata)):
                inputs = x[own], time[own], event[own], None, None if late is None else late[own]
                part, want = loss.value_and_grad(*inputs)
                np.testing.assert_allclose(grad[own], want, atol=1e-11)
                value -= part
            assert abs(value) < 1e-10


@pytest.mark.parametrize(
    ("names", "want"),
    [(["strata"], 1357.4510609), (["entry"], 1714.2469069), (["strata", "entry"], 1138.8420188)],
)
def test_cox_has_the_likelihood_of_lifelines(names, want):
    """The numbers are `-CoxPHFitter().fit(...).log_likelihood_` in lifelines 0.30.3."""
    x, time, event, *others = in_a_cohort(500)
    given = {k: v for k, v in zip(["strata", "entry"], others, strict=True) if k in names}
    loss = xploss.CoxLoss(reduction="sum")
    best = minimize_scalar(lambda slope: loss(slope * x, time, event, **given))
    assert best.fun == pytest.approx(want, abs=1e-6)


def test_an_event_that_is_not_after_its_entry_gives_nan():
    loss, x, time = xploss.CoxLoss(), [0.0, 1, 2], [1.0, 2, 3]
    assert np.isnan(loss(x, time, [1, 1, 1], entry=[0, 2, 0]))
    assert loss(x, time, [1, 0, 1], entry=[0, 2, 0]) == loss(x[::2], time[::2], [1, 1])


def test_cox_refuses_subjects_that_are_each_alone():
    with pytest.raises(ValueError, match="drop the last axis"):
        xploss.CoxLoss(axis=-1)(np.zeros((3, 1)), np.c_[[1, 2, 3]], np.ones((3, 1)))
