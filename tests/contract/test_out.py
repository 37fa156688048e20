"""`out=` puts derivatives into the caller's arrays."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import xploss
from tests.support.compare import assert_close

LOSS = xploss.CrossEntropyLoss()
PRED = np.random.default_rng(0).normal(size=(300, 100)).astype("float32")
LABELS = np.arange(300) % 100


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, torch.tensor])
def test_results_are_the_given_arrays(convert, kernels):
    pred = torch.tensor(PRED) if convert is torch.tensor else PRED
    out = convert(0 * PRED), convert(0 * PRED)
    with xploss.use_kernels(kernels):
        assert LOSS.grad(pred, LABELS, out=out[1]) is out[1]
        assert LOSS.value_and_grad(pred, LABELS, out=out[1])[1] is out[1]
        assert_close(out[1], LOSS.grad(PRED, LABELS))
        grad, hessian = LOSS.grad_and_hessian(pred, LABELS, out=out)
    assert grad is out[0]
    assert hessian is out[1]
    assert_close(out, LOSS.grad_and_hessian(PRED, LABELS))


def test_numpy_allocates_no_gradient():
    out = np.empty_like(PRED)
    LOSS.grad(PRED, LABELS, out=out)
    tracemalloc.start()
    LOSS.grad(PRED, LABELS, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_out_may_be_the_prediction():
    pred = PRED.copy()
    assert_close(LOSS.grad(pred, LABELS, out=pred), LOSS.grad(PRED, LABELS))


@pytest.mark.parametrize(
    ("pred", "out", "message"),
    [
        (PRED, np.empty((2, 300, 100), "float32"), r"out has shape \(2, 300, 100\)"),
        (PRED, np.empty(PRED.shape), "dtype float64"),
        (PRED, np.frombuffer(PRED.tobytes(), "float32").reshape(PRED.shape), "read-only"),
        (PRED, (PRED, PRED), "out has 2 arrays, but needs 1"),
        (PRED, pd.DataFrame(PRED), "out is a DataFrame"),
        (PRED, [], "out is a list"),
        (PRED, torch.tensor(PRED), "out is a Tensor"),
        (jnp.asarray(PRED), jnp.asarray(PRED), "immutable"),
    ],
)
def test_an_unsuitable_out_raises(pred, out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LOSS.grad(pred, LABELS, out=out)


def test_the_same_memory_for_two_outputs_is_refused():
    array, tensor = np.empty((301, 100), "float32"), torch.empty(PRED.shape)
    for pred, out in [
        (PRED, (array[1:],) * 2),
        (PRED, (array[1:], array[:-1])),
        (torch.tensor(PRED), (tensor, tensor.detach())),
    ]:
        with pytest.raises(ValueError, match="out has the same memory for two derivatives"):
            LOSS.grad_and_hessian(pred, LABELS, out=out)


def test_two_outputs_may_be_interleaved():
    both = np.empty((*PRED.shape, 2), "float32")
    out = LOSS.grad_and_hessian(PRED, LABELS, out=(both[..., 0], both[..., 1]))
    assert_close(out, LOSS.grad_and_hessian(PRED, LABELS))
