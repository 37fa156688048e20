"""For every loss, the gradient belongs to the value: at any scale, on kinks and at infinity."""

import numpy as np
import pytest
import torch

import xploss
from tests.cases import every_case, every_loss, needs
from tests.support.case import sample_domain

GRID = np.arange(-8, 9) / 4
"""Numbers whose sums are exact, so that they fall on ties and on the cases' thresholds."""


@pytest.fixture(autouse=True)
def no_compiling():
    with xploss.use_kernels(False):
        yield


def many(case, sampler, rng):
    return case.draw(sampler, rng, (64, *case.shape[1:]))


def per_sample(x):
    return x.reshape(len(x), -1).sum(axis=1)


def at_any_scale(domain, rng, size):
    """Where the domain ends at 0, as for a probability, a sample may be very near that end."""
    shrink = 10.0 ** -rng.choice([0, 0, 6, 13, 20, 50, 100], [size[0]] + [1] * (len(size) - 1))
    return sample_domain(domain, rng, size) * (shrink if domain.bounds[0] == 0 else 1)


def on_the_grid(domain, rng, size):
    low, high = domain.bounds
    inside = domain.among or [x for x in GRID if low < x < high]
    # A sample that draws from few numbers has many ties, and one in four is constant.
    choices = rng.choice(np.array(inside, float), (size[0], 3))
    picks = rng.integers(3, size=size) * (rng.random(size[:1] + [1] * (len(size) - 1)) < 0.75)
    return np.take_along_axis(choices, picks.reshape(size[0], -1), 1).reshape(size)


@every_case
@needs("bound")
def test_the_gradient_is_the_slope_of_the_value(case):
    rng, loss = np.random.default_rng(0), case.loss.replace(reduction="none")
    inputs = many(case, at_any_scale, rng)
    if isinstance(loss, xploss.BCELoss):  # torch floors its gradient sooner than its value
        inputs[0] = np.maximum(inputs[0], 2e-12)
    for index, item in enumerate(loss.inputs):
        if item.name not in case.real_inputs or item.domain.among:
            continue
        x = inputs[index]
        step = x * rng.uniform(-1, 1, x.shape) * 2.0**-24
        up, down = (loss(*inputs[:index], x + h, *inputs[index + 1 :]) for h in (step, -step))
        change = loss.grad(*inputs, wrt=item.name) * 2 * step
        slack = 1e-5 * per_sample(abs(change)) + 1e-13 * per_sample(abs(up))
        assert (abs(per_sample(up - down) - per_sample(change)) <= slack).all(), item.name


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, *inputs):
        return self.loss(*inputs)


@every_loss
@needs("bound")
@pytest.mark.second_tier
def test_an_exported_loss_takes_the_same_side_of_each_kink(case):
    """There autograd differentiates the formula, and never sees the closed form."""
    loss, names = case.loss.replace(reduction="sum"), case.real_inputs
    inputs = many(case, on_the_grid, np.random.default_rng(0))
    dense, (low, high) = case.dense(inputs), loss.inputs[0].domain.bounds
    with np.errstate(all="ignore"):
        marks = [np.broadcast_to(mark(loss, *dense), dense[0].shape) for mark in case.landmarks]
    marks += [x for x in dense[1:] if x.shape == dense[0].shape]
    # Only exact landmarks are on their kink for both ways of computing.
    preds = [np.where((x % 2.0**-8 == 0) & (low < x) & (x < high), x, dense[0]) for x in marks]
    inputs = [np.concatenate([dense[0], *preds])] + [
        np.concatenate([x] * (len(preds) + 1)) for x in inputs[1:]
    ]
    tensors = tuple(torch.tensor(x, requires_grad=i < len(names)) for i, x in enumerate(inputs))
    value = torch.export.export(Model(loss), tensors).module()(*tensors)
    got = torch.autograd.grad(value, tensors[: len(names)], materialize_grads=True)
    for name, x, want in zip(names, got, loss.grad(*inputs, wrt=names), strict=True):
        no_pole = np.isfinite(want)
        np.testing.assert_allclose(x[no_pole], want[no_pole], rtol=1e-9, atol=1e-9, err_msg=name)


@every_case
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@needs("limit", "any shape")
def test_an_infinite_input_gives_no_nan(case, dtype):
    loss = case.loss.replace(reduction="none")
    for index, item in enumerate(case.inputs):
        for bound in filter(np.isinf, () if item.integer else item.domain.bounds):
            inputs = case.sample(dtype, (16, *case.shape[1:]))
            inputs[index].reshape(16, -1)[:, 0] = bound
            value, grads = loss.value_and_grad(*inputs, wrt=case.real_inputs)
            if index == 0 or item.predicted:
                assert not np.isnan(value).any(), f"at {item.name} = {bound}"
            has_limit = ~np.isnan(per_sample(value))
            for name, x in zip(case.real_inputs, grads, strict=True):
                assert not np.isnan(x[has_limit]).any(), f"for {name} at {item.name} = {bound}"
