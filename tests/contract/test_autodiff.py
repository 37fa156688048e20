"""For every loss, what torch's and JAX's autodiff give is what the closed forms give."""

import jax
import numpy as np
import pytest
import torch

from tests.cases import every_loss, every_shape, needs
from tests.support.compare import assert_close
from tests.support.sweep import vector_for


def by_torch(loss, inputs, count, vector, keywords):
    tensors = [torch.tensor(x, requires_grad=i < count) for i, x in enumerate(inputs)]
    value = loss(*tensors, **keywords)
    grads = torch.autograd.grad(value, tensors[:count], retain_graph=True)
    (grad,) = torch.autograd.grad(value, tensors[0], create_graph=True)
    (hvp,) = torch.autograd.grad(grad, tensors[0], torch.tensor(vector), materialize_grads=True)
    return [x.numpy(force=True) for x in (value, *grads, hvp)]


def by_jax(loss, inputs, count, vector, keywords):
    @jax.jit
    def derivatives(pred, *others):
        differentiate = jax.value_and_grad(lambda *x: loss(*x, **keywords), range(count))
        (value, grads), (_, (hvp, *_)) = jax.jvp(
            lambda x: differentiate(x, *others), [pred], [vector]
        )
        return value, *grads, hvp

    with jax.enable_x64():
        return derivatives(*inputs)


@every_loss
@pytest.mark.parametrize("differentiate", [by_torch, by_jax])
@pytest.mark.matrix(unless=lambda case, differentiate: case.typical or differentiate is by_torch)
@needs("hessian")
@pytest.mark.second_tier
def test_gradients_and_second_derivatives(case, differentiate):
    """One sample is masked and holds NaN, and one has a prediction of 0, where false kinks lie."""
    inputs, names = case.sample("float64"), case.real_inputs
    vector = vector_for(inputs[0])
    inputs[0][0] = np.nan
    if case.loss.inputs[0].domain.bounds[0] < 0 and case.smooth_at_zero:
        inputs[0][1] = 0
    keywords = {"where": np.arange(case.shape[0]) > 0}

    value, grads = case.loss.value_and_grad(*inputs, wrt=names, **keywords)
    want = [value, *grads, case.loss.hvp(*inputs, vector=vector, **keywords)]
    assert all(np.isfinite(x).all() for x in want)
    assert_close(differentiate(case.loss, inputs, len(names), vector, keywords), want, ulps=1024)


@every_shape
def test_per_sample_gradients_by_vmap(case):
    inputs = [torch.tensor(x) for x in case.sample("float64")]
    batched = torch.func.vmap(torch.func.grad(case.loss))(*(x[None] for x in inputs))
    assert_close(batched[0], case.loss.grad(*inputs), ulps=256)
