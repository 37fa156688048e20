"""Value and gradient by each library, as functions that make a fresh gradient each time."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import torch

import xploss
import xploss.jax
import xploss.torch
from benchmarks import peers
from tests.support.case import sample_domain

THREADS = torch.get_num_threads()
_POOL = ThreadPoolExecutor(THREADS)


@functools.lru_cache(maxsize=6)
def _numbers(domain, shape, dtype, seed):
    numbers = sample_domain(domain, np.random.default_rng(seed), shape).astype(dtype)
    return np.where(numbers == 0, -1, numbers) if domain.among else numbers  # the peers need ±1


def inputs_for(loss, shape, dtype="float32"):
    """Multiclass losses get labels. The others get dense targets."""
    rows = loss._row_axes(len(shape)) or ()
    units = tuple(size for axis, size in enumerate(shape) if axis not in rows)
    inputs = [
        _numbers(item.domain, units if item.per_row else shape, dtype, seed)
        for seed, item in enumerate(
            loss.inputs[: 1 if isinstance(loss, xploss.Multiclass) else None]
        )
    ]
    if isinstance(loss, xploss.Multiclass):
        inputs.append(np.random.default_rng(1).integers(shape[loss.axis], size=units))
    return inputs


def by_numpy(loss, inputs, **keywords):
    return functools.partial(loss.value_and_grad, *inputs, **keywords)


def by_torch(criterion, inputs, dtype=None):
    pred, *others = map(torch.from_numpy, inputs)
    pred = pred.to(dtype or pred.dtype).requires_grad_()

    def run():
        value = criterion(pred, *others)
        value.backward()
        grad, pred.grad = pred.grad, None
        return value.detach(), grad

    return run


def by_compiled_torch(criterion, inputs):
    torch.compiler.reset()
    return by_torch(torch.compile(criterion, dynamic=False), inputs)


def by_jax(function, inputs):
    wide = inputs[0].dtype == "float64"
    with jax.enable_x64(wide):
        arrays = [jax.numpy.array(x) for x in inputs]
        compiled = jax.jit(jax.value_and_grad(function)).lower(*arrays).compile()
    return lambda: jax.block_until_ready(compiled(*arrays))


def by_scikit_learn(name, inputs):
    loss, (pred, target) = peers.SCIKIT_LEARN[name](), inputs
    target = target.astype(pred.dtype)
    if name == "ExponentialLoss":
        target = np.maximum(target, 0)
    if not loss.is_multiclass:
        pred, target = pred.ravel(), target.ravel()

    def run():
        values, grad = loss.loss_gradient(target, pred, n_threads=THREADS)
        return values.mean(), grad

    return run


def by_peers(loss, inputs):
    """Every peer that has the loss. Those of torch and JAX are checked to do the same job."""
    name, runners = type(loss).__name__, {}
    channels_first = getattr(loss, "axis", None) == 1
    if criterion := peers.in_torch(loss):
        runners["torch"] = by_torch(criterion, inputs)
        runners["torch.compile"] = by_compiled_torch(criterion, inputs)
    if found := peers.in_jax(loss, inputs):
        peer, function = found
        moved = (lambda p, y: function(jax.numpy.moveaxis(p, 1, -1), y)) if channels_first else None
        runners[peer] = by_jax(moved or function, inputs)
    for peer, run in runners.items():
        np.testing.assert_allclose(
            float(run()[0]), loss(*inputs), 5e-3, 1e-5, err_msg=f"{name}, {peer}"
        )
    if name in peers.SCIKIT_LEARN and not channels_first:
        runners["scikit-learn"] = by_scikit_learn(name, inputs)
    return runners


def floor(inputs):
    """Threads that read each input of the prediction's size, and fill a fresh array like it."""
    arrays = [x.reshape(-1).view(f"u{x.itemsize}") for x in inputs if x.shape == inputs[0].shape]
    block = 2**17  # a third input is merged while the result is still in the cache

    def fill(out, part):
        for start in range(part.start, part.stop, block) if len(arrays) > 2 else [part.start]:
            here = slice(start, min(start + block, part.stop)) if len(arrays) > 2 else part
            np.bitwise_or(arrays[0][here], arrays[1][here] if arrays[1:] else 0, out=out[here])
            for extra in arrays[2:]:
                out[here] |= extra[here]

    def run():
        out = np.empty_like(arrays[0])
        ends = [len(out) * thread // THREADS for thread in range(THREADS + 1)]
        list(_POOL.map(functools.partial(fill, out), map(slice, ends, ends[1:])))

    return run
