"""The losses that sort or scan: against their definitions, on every backend and route."""

import itertools
import math
import pickle
from typing import NamedTuple

import jax
import numpy as np
import pytest
import torch

import xploss
import xploss.jax
import xploss.torch
from tests.support.backends import BACKENDS, COMPILED_TORCH, kernels_at_every_size, over_backends
from tests.support.compare import assert_close


def ctc(loss, log_probs, target, duration, length):
    """A sum over every alignment."""
    wanted, paths = target[:length].tolist(), []
    for path in itertools.product(range(log_probs.shape[1]), repeat=int(duration)):
        if [c for c, _ in itertools.groupby(path) if c != loss.blank] == wanted:
            paths.append(log_probs[range(duration), path].sum())
    return -torch.stack(paths).logsumexp(0)


def lovasz(loss, logits, labels):
    """The integral over thresholds of the Jaccard loss of the pixels whose error exceeds each."""
    kept, total = labels.ravel() != loss.ignore_index, 0
    for c, p in enumerate(logits.softmax(0).flatten(1)[:, kept]):
        own = labels.ravel()[kept] == c
        errors = (p - own.double()).abs()
        levels = [*errors.sort(descending=True).values, 0]
        for high, low in itertools.pairwise(levels):
            wrong = errors >= high
            total += loss.weight[c] * (high - low) * wrong.sum() / (own | wrong).sum()
    return total / len(logits)


def crps(loss, x, y):
    return (x - y).abs().mean() - (x[:, None] - x).abs().sum() / (2 * len(x) * (len(x) - loss.fair))


def cox(loss, x, time, event, weight=None):
    weight, total = torch.ones_like(x) if weight is None else weight, 0
    for t in time[event == 1].unique():
        tied, risk = (time == t) & (event == 1), weight * x.exp()
        for gone in range(count := int(tied.sum())):
            left = (
                risk[time >= t].sum()
                - (loss.ties_method == "efron") * risk[tied].sum() * gone / count
            )
            total += weight[tied].mean() * left.log()
        total -= (weight * x)[tied].sum()
    return total


def listmle(loss, x, y):
    x = x[y.argsort(descending=True, stable=True)]
    return sum(x[i:].logsumexp(0) - x[i] for i in range(len(x)))


def pairwise(loss, x, y):
    def ndcg(order):
        return sum((2 ** y[i] - 1) / math.log2(2 + k) for k, i in enumerate(order[: loss.topn]))

    order, total = x.argsort(descending=True).tolist(), 0
    for i, j in (y[:, None] > y).nonzero().tolist():
        swapped = [{i: j, j: i}.get(k, k) for k in order]
        change = abs(ndcg(swapped) - ndcg(order)) / ndcg(y.argsort(descending=True).tolist())
        total += (change if loss.lambdaweight else 1) * (x[j] - x[i]).exp().log1p()
    return total


class Case(NamedTuple):
    loss: xploss.Loss
    definition: object
    inputs: list
    has_hessian: bool = True

    def expected(self, x):
        others = map(torch.as_tensor, self.inputs[1:])
        return torch.stack(
            [self.definition(self.loss, *unit) for unit in zip(x, *others, strict=True)]
        )

    def arrays(self, dtype):
        return [x.astype(dtype) if x.dtype.kind == "f" else x.copy() for x in self.inputs]


def _cases():
    rng, each = np.random.default_rng(0), {"reduction": "none"}
    x, logits, frames = (
        rng.normal(size=shape).astype("float32").astype(float)
        for shape in ((3, 19), (3, 3, 2, 5), (3, 5, 3))
    )
    grades, events = (rng.integers(n, size=x.shape).astype(float) for n in (4, 2))
    speech = [
        frames,
        np.array([[2, 2, 0], [0, 2, -100], [7, 7, 7]]),
        np.array([5, 4, 3]),
        np.array([3, 2, 0]),
    ]
    image = [logits, rng.choice([0, 1, 255], (3, 2, 5))]
    weight = np.array([0.5, 2, 1])
    return {
        "ctc": Case(xploss.CTCLoss(1, batch_first=True, **each), ctc, speech, False),
        "lovasz": Case(
            xploss.LovaszSoftmaxLoss(weight, ignore_index=255, **each), lovasz, image, False
        ),
        "crps": Case(xploss.EnsembleCRPSLoss(**each), crps, [x, grades[:, 0] / 4]),
        "efron": Case(xploss.CoxLoss(axis=1, **each), cox, [x, grades, events]),
        "listmle": Case(xploss.ListMLELoss(**each), listmle, [x, grades]),
        "lambdarank": Case(xploss.PairwiseLogisticLoss("ndcg", 5, **each), pairwise, [x, grades]),
        "fair": Case(xploss.EnsembleCRPSLoss(True, **each), crps, [x, grades[:, 0] / 4]),
        "breslow": Case(xploss.CoxLoss("breslow", axis=1, **each), cox, [x, grades, events]),
        "ranknet": Case(xploss.PairwiseLogisticLoss(**each), pairwise, [x, grades]),
    }


CASES = _cases()
every_case = pytest.mark.parametrize("name", CASES)
each_loss = pytest.mark.parametrize("name", list(CASES)[:6])


def value_and_grad(case):
    x = torch.tensor(case.inputs[0], requires_grad=True)
    value = case.expected(x)
    return value.detach().numpy(), torch.autograd.grad(value.sum(), x)[0].numpy()


@pytest.mark.every_route
@pytest.mark.matrix(
    unless=lambda xp, name, dtype: (
        xp.name == "numpy" or (dtype == "float32" and name in ("ctc", "listmle"))
    )
)
@every_case
def test_value_and_gradient_are_the_definition_s(xp, name, dtype):
    case = CASES[name]
    assert_close(xp.run(case.loss, "value_and_grad", *case.arrays(dtype)), value_and_grad(case))


@pytest.mark.matrix(unless=lambda xp, **_: xp.name == "numpy")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_hessian])
def test_second_derivatives(xp, name):
    case, inputs = CASES[name], CASES[name].arrays("float32")
    x, vector = torch.tensor(case.inputs[0]), np.cos(3 * inputs[0])
    hessian = torch.func.jacrev(torch.func.grad(lambda x: case.expected(x).sum()))(x)
    hessian = hessian.reshape(x.numel(), -1).numpy()
    _, diagonal = xp.run(case.loss, "grad_and_hessian", *inputs)
    assert_close(diagonal.ravel(), hessian.diagonal())
    assert_close(xp.run(case.loss, "hvp", *inputs, vector=vector).ravel(), hessian @ vector.ravel())


@pytest.mark.matrix(unless=lambda name, **_: name == "ctc")
@each_loss
def test_autodiff_goes_on_to_the_second_order(name):
    case = CASES[name]
    (x, *others), vector = case.inputs, np.cos(3 * case.inputs[0])

    def by_torch(function):
        slope = torch.func.grad(lambda x: function(x).sum())
        return torch.func.grad(lambda x: (slope(x) * torch.tensor(vector)).sum())(torch.tensor(x))

    want = by_torch(case.expected).numpy()
    assert_close(by_torch(lambda x: case.loss(x, *others)).numpy(), want, terms=1)
    with jax.enable_x64():
        slope = jax.grad(lambda x: case.loss(x, *others).sum())
        assert_close(jax.jvp(slope, [jax.numpy.asarray(x)], [vector])[1], want, terms=1)


@pytest.mark.every_route
@over_backends([COMPILED_TORCH, *(x for x in BACKENDS if hasattr(x, "differentiate"))])
@pytest.mark.matrix(unless=lambda name, **_: name == "ctc")
@each_loss
def test_training_step_on_each_route(xp, name):
    case = CASES[name]
    with xp.activate(float64=False):
        got = xp.differentiate(case.loss.replace(reduction="sum"), *case.arrays("float32"), count=1)
    assert_close(list(got), value_and_grad(case)[1])


@each_loss
def test_masked_and_weighted_samples(name):
    case, inputs = CASES[name], CASES[name].arrays("float64")
    value, grad = value_and_grad(case)
    for x in inputs:
        x[0] = np.nan if x.dtype.kind == "f" else 10**6
    weight = np.array([0.0, 2.0, 0.5])
    want = value * weight, (grad.T * weight).T
    for kernels in (True, False):
        with xploss.use_kernels(kernels):
            got = case.loss.value_and_grad(*inputs, sample_weight=[1, 2, 0.5], where=weight > 0)
        assert_close(got, want)


@each_loss
def test_nan_spoils_its_own_sample_only(name):
    case, inputs = CASES[name], CASES[name].arrays("float64")
    inputs[0][0] = np.nan
    value, grad = case.loss.value_and_grad(*inputs)
    assert np.isnan(value[0])
    assert np.isnan(grad[0]).any()
    assert_close((value[1:], grad[1:]), [x[1:] for x in value_and_grad(case)])


@pytest.mark.parametrize("name", ["efron", "listmle", "lambdarank"])
def test_masked_padding_changes_nothing(name):
    loss, inputs = CASES[name].loss.replace(reduction="mean"), CASES[name].inputs
    padded = [np.insert(x, [0, 7, 19], np.nan, axis=1) for x in inputs]
    kept = ~np.isnan(padded[0])
    value, grad = loss.value_and_grad(*padded, where=kept)
    assert_close((value, grad[kept].reshape(3, -1)), loss.value_and_grad(*inputs))
    assert not grad[~kept].any()


@each_loss
def test_views_half_precision_and_empty_batches(name):
    case, inputs = CASES[name], CASES[name].arrays("float64")
    assert "fused CPU kernel" in case.loss.explain(*inputs)
    assert_close(case.loss.value_and_grad(*map(np.asfortranarray, inputs)), value_and_grad(case))
    half = case.arrays("float16")
    assert_close(case.loss.grad(*half), case.loss.grad(half[0].astype(float), *half[1:]), ulps=1)
    assert case.loss(*(x[:0] for x in inputs)).shape == (0,)


@each_loss
def test_adapters_pickles_and_dask(name, da):
    case, want = CASES[name], value_and_grad(CASES[name])
    assert pickle.loads(pickle.dumps(case.loss)) == case.loss
    assert b"xploss." not in pickle.dumps(case.loss)
    module = getattr(xploss.torch, type(case.loss).__name__)(**case.loss.__getstate__())
    assert_close(module(*map(torch.tensor, case.inputs)).numpy(), want[0])
    traced = torch.fx.symbolic_trace(module)
    assert_close(traced(*map(torch.tensor, case.inputs)).numpy(), want[0])
    with kernels_at_every_size():
        assert_close(xploss.jax.function(case.loss)(*case.arrays("float32")), want[0])
    chunked = [da.from_array(x, (2, *x.shape[1:])) for x in case.inputs]
    assert_close(da.compute(*case.loss.value_and_grad(*chunked)), want)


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
    (x, time, event), loss = (x[0] for x in CASES["efron"].inputs), xploss.CoxLoss()
    weight = np.linspace(0.5, 3, len(x))
    want = cox(loss, *map(torch.tensor, (x, time, event, weight))).numpy() / (weight @ event)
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


@pytest.mark.matrix(unless=lambda name: name in ("ctc", "crps"))
@each_loss
def test_the_tools_take_it_or_say_why_not(name):
    loss = type(CASES[name].loss)()
    if CASES[name].has_hessian:
        xploss.testing.check_loss(loss)
        return
    for tool in (xploss.testing.check_loss, xploss.plot):
        with pytest.raises(TypeError, match="whose inputs differ in length"):
            tool(loss)


def test_lovasz_names_what_is_wrong():
    (logits, labels), loss = CASES["lovasz"].inputs, xploss.LovaszSoftmaxLoss()
    with pytest.raises(
        ValueError, match=r"target holds 255, but 3 classes have labels in \[0, 3\)"
    ):
        loss(logits, labels)
    with pytest.raises(ValueError, match=r"it must have shape \(3, 2, 5\)"):
        loss(logits, labels[:, None])
    with pytest.raises(ValueError, match="with one class"):
        loss(logits[:, :1], labels)
    last = loss.replace(class_axis=-1, ignore_index=255)
    assert_close(
        last(np.moveaxis(logits, 1, -1), labels), last.replace(class_axis=1)(logits, labels)
    )


@pytest.mark.parametrize("times", [1e9 + np.arange(4.0), 10**9 + np.arange(4)])
@pytest.mark.parametrize("kernels", [True, False])
def test_cox_tells_apart_times_that_float32_cannot(times, kernels):
    x, events = np.float32([1, -1, 0.5, 2]), [1, 1, 0, 1]
    with xploss.use_kernels(kernels):
        assert_close(xploss.CoxLoss()(x, times, events), xploss.CoxLoss()(x, [0, 1, 2, 3], events))
