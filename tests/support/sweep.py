"""Hard inputs: every magnitude, confident predictions, near-perfect fits, and kinks."""

import functools

import numpy as np

from tests.support.case import sample_domain
from tests.support.oracle import Oracle


def vector_for(pred):
    return np.random.default_rng(1).normal(size=pred.shape).astype("float32").astype(pred.dtype)


def _every_method(loss, *inputs, vector, wrt):
    """In one function, which a jitting backend compiles once."""
    first = loss.value_and_grad(*inputs, wrt=wrt)
    if vector is None:
        return first
    return *first, *loss.grad_and_hessian(*inputs), loss.hvp(*inputs, vector=vector)


def outputs_of(xp, case, inputs, vector=None):
    """What a backend computes, as (name, array) pairs with an oracle's names."""
    loss = case.loss.replace(reduction="none")
    if not case.can("hessian"):
        value, grads = xp.run(loss, _every_method, *inputs, vector=None, wrt=case.real_inputs)
        return [("value", value), *zip(case.real_inputs, grads, strict=True)]
    vector = vector_for(inputs[0]) if vector is None else vector
    value, grads, grad, hessian, hvp = xp.run(
        loss, _every_method, *inputs, vector=vector, wrt=case.real_inputs
    )
    gradients = [*zip(case.real_inputs, grads, strict=True), (case.real_inputs[0], grad)]
    return [("value", value), *gradients, ("hessian", hessian), ("hvp", hvp)]


@functools.lru_cache(maxsize=512)
def hard_oracle(case, dtype, seed):
    with np.errstate(all="ignore"):
        inputs = _hard_inputs(case, np.finfo(dtype), np.random.default_rng(seed))
    return Oracle(case, inputs, vector_for(inputs[0]))


def _hard_inputs(case, info, rng):
    shape = case.shape
    per_unit = [1 if axis in case.row_axes(len(shape)) else n for axis, n in enumerate(shape)]

    drawn = []

    def by_unit(size):
        return per_unit if tuple(size) == shape else size

    def choose(size, *candidates):
        return np.choose(rng.integers(len(candidates), size=by_unit(size)), candidates)

    def magnitudes(size):
        """Near 1, where exponentials saturate, and anywhere: alike within a unit or not."""
        return choose(
            size,
            rng.lognormal(size=size),
            2 ** rng.uniform(-14, 3, size),
            2 ** rng.uniform(2, np.log2(info.maxexp), size),
            2 ** rng.uniform(info.minexp + 2, info.maxexp - 2, by_unit(size))
            * rng.uniform(0.3, 3, size),
            2 ** rng.uniform(info.minexp, info.maxexp, size),
        )

    def sample(domain, rng, size):
        low, high = domain.bounds
        if domain.among:
            return sample_domain(domain, rng, size)
        if np.isinf(low) and np.isinf(high):
            return rng.choice([-1, 1], size) * magnitudes(size)
        if np.isinf(low) or np.isinf(high):
            return low + magnitudes(size) if np.isinf(high) else high - magnitudes(size)
        close = (high - low) * 2 ** -rng.uniform(1, info.nmant, size)
        tiny = (high - low) * 2 ** rng.uniform(info.minexp + 1, -1, size)
        edges = [low + close, low + tiny, high - close]
        if drawn:  # a target may lie on a bound, where a prediction's derivatives are one-sided
            edges.append(np.where(rng.random(size) < 0.3, high, low))
        mixed = np.choose(rng.integers(len(edges), size=size), edges)
        return choose(size, sample_domain(domain, rng, size), edges[-1], mixed)

    def draw(domain, rng, size):
        drawn.append(sample(domain, rng, size))
        return drawn[-1]

    def rounded(x):
        return np.asarray(x).astype(info.dtype) if x.dtype.kind == "f" else x

    inputs = [rounded(x) for x in case.draw(draw, rng, shape)]
    pred, dense = inputs[0], case.dense(inputs)
    marks = [landmark(case.loss, *dense) for landmark in case.landmarks]
    marks += [dense[1]] if dense[1].shape == shape else []
    candidates = [pred] * max(len(marks), 2)
    for mark in marks:
        offset = rng.choice([-1, 1], shape) * 2 ** -rng.uniform(2, info.nmant + 1, shape)
        beside = rounded(mark + offset * np.where(mark == 0, 1, mark).astype(float))
        low, high = case.loss.inputs[0].domain.bounds
        usable = (low < beside) & (beside < high) & (np.abs(beside) >= info.tiny)
        candidates.append(np.where(usable, beside, pred))
    inputs[0] = choose(shape, *candidates)
    return [
        np.where(_is_normal(x, info), x, y)
        for x, y in zip(inputs, case.sample(info.dtype), strict=True)
    ]


def _is_normal(x, info):
    return (x == 0) | ((np.abs(x) >= info.tiny) & np.isfinite(x))
