"""The losses over all pairs, against their peers and their plain formulas."""

import pickle
import tracemalloc

import jax
import numpy as np
import optax
import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import xploss
import xploss.jax
import xploss.torch
from tests.cases.products import pair_losses as plain
from tests.frameworks.test_torch_head import compiled, step
from tests.losses.test_linear_head import assert_alike
from xploss._loss.tools import snake_case
from xploss.losses import pairs

COUNT = 70
LABELLED = ("NTXentLoss", "SupConLoss")
every_loss = pytest.mark.parametrize("name", pairs.__all__)


def sample(name, dtype="float64", count=COUNT, further=3):
    """Some labels are alone, and all are too large for float32 to tell apart."""
    rng = np.random.default_rng(0)
    first, keys = (rng.normal(size=(n, 6)).astype(dtype) for n in (count, count + further))
    return first, rng.integers(count // 2 + 1, size=count) + 2**30 if name in LABELLED else keys


def tensors(arrays):
    return [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]


def real(name):
    return ("embeddings",) if name in LABELLED else ("queries", "keys")


def plain_mean(name, *inputs, **settings):
    values, counts = plain(name, *inputs, **settings)
    return values.sum() / counts.sum()


def reference(name, arrays):
    inputs = tensors(x.astype(float) if x.dtype.kind == "f" else x for x in arrays)
    value = plain_mean(name, *inputs)
    grads = torch.autograd.grad(value, inputs[: len(real(name))])
    return value.item(), [x.numpy() for x in grads]


def loss_of(name, **settings):
    return getattr(xploss, name)(**{"temperature": 0.2, "block_size": 35, **settings})


@pytest.mark.parametrize("name", LABELLED)
def test_against_pytorch_metric_learning(name):
    from pytorch_metric_learning import losses as pml  # a GPU check lacks it

    inputs = tensors(sample(name))
    assert_close(*(step(getattr(module, name)(), inputs) for module in (xploss.torch, pml)))


def test_against_optax():
    inputs = sample("NTXentLoss", "float32")
    functions = xploss.jax.nt_xent_loss, optax.losses.ntxent
    assert_alike(*(jax.jit(jax.value_and_grad(f))(*inputs) for f in functions))


@every_loss
@pytest.mark.parametrize("closeness", [1.0, 0.05], ids=["untrained", "trained"])
def test_float32_is_as_close_as_the_plain_formula(name, closeness):
    rng = np.random.default_rng(0)
    first = rng.normal(size=(200, 64))
    inputs = first, first + closeness * 10 * rng.normal(size=first.shape)
    if name in LABELLED:
        inputs = np.concatenate(inputs), np.arange(400) % 200
    inputs = [x.astype("float32") if x.dtype.kind == "f" else x for x in inputs]
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in inputs]

    def gradient(function, arrays):
        return step(function, tensors(arrays))[1][0]

    def theirs(*inputs):
        return plain_mean(name, *inputs, temperature=0.07)

    want = gradient(theirs, wide)
    errors = [
        (gradient(f, inputs) - want).norm() for f in (loss_of(name, temperature=0.07), theirs)
    ]
    assert errors[0] < 1.25 * errors[1]


@every_loss
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_weights_and_any_upstream(name, reduction):
    inputs, weight = tensors(sample(name)), torch.arange(COUNT).double() % 3

    def want(*inputs):
        values, counts = (weight * x for x in plain(name, *inputs))
        return {"mean": values.sum() / counts.sum(), "sum": values.sum(), "none": values}[reduction]

    got = step(loss_of(name, reduction=reduction), inputs, sample_weight=weight)
    assert_close(got, step(want, inputs))


@every_loss
def test_further_keys_are_negatives_beside_a_mask(name):
    inputs, where = sample(name), np.arange(COUNT) % 4 != 1
    want = reference(name, [np.delete(x, np.nonzero(~where), axis=0) for x in inputs])
    value, (grad, *_) = loss_of(name).value_and_grad(*inputs, wrt=real(name), where=where)
    assert_alike((value, grad[where]), (want[0], want[1][0]))


@every_loss
@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_batches_and_zero_vectors_are_finite(name, count):
    first, second = sample(name, count=count, further=0)
    first[:1] = 0
    value, grad = loss_of(name).value_and_grad(first, 0 * second if name in LABELLED else second)
    assert np.isfinite(grad).all()
    assert np.isfinite(value)
    if name == "SigLIPLoss":  # which needs no other sample: each pair is judged by itself
        loss, rows = loss_of(name), np.linalg.norm(first, axis=1, keepdims=True)
        cosines = first / np.maximum(rows, 1e-30) @ second.T / np.linalg.norm(second, axis=1)
        terms = np.logaddexp(0, (1 - 2 * np.eye(count)) * (cosines / loss.temperature + loss.bias))
        assert value == pytest.approx(terms.sum() / max(count, 1))
    else:
        assert (value > 0) == (count == 2 and name not in LABELLED)


@every_loss
@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.matrix(unless=lambda name, prepare: prepare is not compiled or name == "CLIPLoss")
def test_the_module_trains_its_settings(name, prepare):
    values = {"temperature": 0.2, "bias": -3.0} if name == "SigLIPLoss" else {"temperature": 0.2}
    settings = {k: nn.Parameter(torch.tensor(x, dtype=torch.float64)) for k, x in values.items()}
    module, inputs = getattr(xploss.torch, name)(**settings), tensors(sample(name))
    want = step(lambda *x: plain_mean(name, *x, **settings), inputs, *settings.values())
    assert_close(step(prepare(module), inputs, *module.parameters()), want)


@pytest.mark.parametrize("name", ["CLIPLoss", "NTXentLoss"])
def test_torch_transforms(name):
    first, second = (x.detach() for x in tensors(sample(name, count=8)))

    def results(function):
        def squared(x):
            return function(x, second) ** 2

        return (
            func.vmap(func.grad(squared))(torch.stack([first, first.flip(0)])),
            func.grad(lambda x: func.grad(squared)(x).square().sum())(first),
            func.hessian(squared)(first),
        )

    assert_close(results(loss_of(name)), results(lambda *x: plain_mean(name, *x)))


@every_loss
@pytest.mark.matrix(unless=lambda name: name == "CLIPLoss")
def test_jax_differentiates_the_temperature_twice(name):
    inputs, function = sample(name, "float32"), getattr(xploss.jax, snake_case(name))
    slope = jax.grad(lambda x: function(*inputs, temperature=x, block_size=35) ** 2)
    temperature = torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    squared = plain_mean(name, *tensors(sample(name)), temperature=temperature) ** 2
    (want,) = torch.autograd.grad(squared, temperature, create_graph=True)
    want = want.item(), torch.autograd.grad(want, temperature)[0].item()
    assert_alike(jax.jit(jax.value_and_grad(slope))(0.2), want)


@every_loss
def test_memory_is_linear_in_the_batch(name):
    loss, inputs = loss_of(name, block_size=100), sample(name, "float32", count=4000)
    loss.grad(*inputs)
    tracemalloc.start()
    loss.grad(*inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 * 4000 * 4 < peak < 0.1 * 4000 * 4000 * 4


@every_loss
def test_the_usual_methods(name):
    loss, inputs = loss_of(name), sample(name)
    assert pickle.loads(pickle.dumps(loss)) == loss
    assert b"xploss." not in pickle.dumps(loss)
    assert_alike(np.divide(*loss.sum_and_weight(*inputs)), loss(*inputs))
    assert_alike((loss + 2 * loss).grad(*(x.tolist() for x in inputs)), 3 * loss.grad(*inputs))
    assert "blocks of rows" in (2 * loss).explain(*inputs)


QUERIES, KEYS = sample("CLIPLoss")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xploss.CLIPLoss(temperature=0), "temperature is 0"),
        (lambda: xploss.CLIPLoss([1, 2])(QUERIES, KEYS), "temperature has shape"),
        (lambda: xploss.CLIPLoss()(QUERIES[0], KEYS), r"must be \(samples, features\)"),
        (lambda: xploss.CLIPLoss()(KEYS, QUERIES), "a row for each"),
        (
            lambda: xploss.CLIPLoss()(QUERIES, KEYS[:, 1:]),
            r"must be \(samples, features\) and \(keys, features\)",
        ),
        (lambda: xploss.CLIPLoss()(QUERIES, None), "keys is None"),
        (lambda: xploss.CLIPLoss()(QUERIES, KEYS, where=[True, False]), "one number per sample"),
        (
            lambda: xploss.CLIPLoss()(QUERIES, KEYS, sample_weight=-1.0),
            "^CLIPLoss: sample_weight holds -1",
        ),
        (
            lambda: xploss.SupConLoss()(QUERIES, QUERIES[:, 0]),
            "^SupConLoss: labels holds 0.1257.*whole floats",
        ),
        (lambda: xploss.SupConLoss()(QUERIES, [0, 1]), "labels has shape"),
        (lambda: xploss.SupConLoss().grad(QUERIES, [0] * COUNT, wrt="labels"), "wrt is 'labels'"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("name", ["InfoNCELoss", "CLIPLoss", "SigLIPLoss"])
@pytest.mark.parametrize("weight", [None, np.ones(6, "float32")])
def test_a_key_with_the_same_id_is_no_negative(xp, name, weight):
    rng, ids = np.random.default_rng(0), np.array([7, 3, 7, 1, 3, 7, 1, 9])
    inputs = [rng.normal(size=(count, 4)).astype("float32") for count in (6, 8)]

    def reference(queries, keys):
        scores = torch.cosine_similarity(queries[:, None], keys[None], dim=-1) / 0.5
        own = torch.eye(6, 8, dtype=bool)
        scores = scores.masked_fill(torch.tensor(ids[:6, None] == ids) & ~own, -torch.inf)
        if name == "SigLIPLoss":
            return -nn.functional.logsigmoid((scores - 10) * (2 * own - 1)).sum(1).mean()
        rows, columns = (-scores.log_softmax(axis).diagonal().mean() for axis in (1, 0))
        return (rows + columns) / 2 if name == "CLIPLoss" else rows

    want = func.grad_and_value(reference, (0, 1))(*(torch.tensor(x).double() for x in inputs))
    loss, wrt = getattr(xploss, name)(0.5, block_size=4), ("queries", "keys")
    got = xp.run(loss, "value_and_grad", *inputs, key_ids=ids, wrt=wrt, sample_weight=weight)
    assert_alike(got, want[::-1])


def test_ids_reach_the_adapters_and_must_be_exact():
    queries, ids = torch.eye(3), [2**40, 2**40, 2**40 + 1]
    want = xploss.InfoNCELoss(1.0)(queries, queries, [0, 0, 1])
    assert xploss.torch.InfoNCELoss(1.0)(queries, queries, key_ids=ids) == want
    assert xploss.torch.functional.info_nce_loss(queries, queries, ids, temperature=1.0) == want
    with pytest.raises(ValueError, match=r"key_ids must hold integers \(in JAX, of 32 bits\)"):
        xploss.jax.info_nce_loss(np.eye(3), np.eye(3), key_ids=ids)
    with pytest.raises(ValueError, match=r"keys has shape \(3, 3\) but key_ids has shape \(2,\)"):
        xploss.InfoNCELoss()(queries, queries, [0, 1])
