"""The routes by which people call a loss. A *runner* does a job once, with a fresh result."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
import torch

import xploss
import xploss.jax
import xploss.torch
from benchmarks import peers
from xploss._backends import fused

THREADS = torch.get_num_threads()
_POOL = ThreadPoolExecutor(THREADS)


def on_numpy(job):
    """Our runner. Its peers are those of the other routes, and `by_scikit_learn`."""
    if job.vector is not None:
        return functools.partial(job.loss.hvp, *job.inputs, vector=job.vector)
    call = functools.partial(job.loss if job.value_alone else job.loss.value_and_grad, *job.inputs)
    if job.where is not None:
        return functools.partial(call, where=job.where)
    if len(job.trained) > 1 and not job.value_alone:
        return functools.partial(call, wrt=tuple(job.loss.inputs[i].name for i in job.trained))
    return call


def by_scikit_learn(job):
    """Its runner, or None if it cannot do the job."""
    pred, target, *_ = job.inputs
    multiclass = isinstance(job.loss, xploss.Multiclass)
    plain = job.where is None and job.vector is None and pred.itemsize > 2 and not job.on_axis_1
    if job.name not in peers.SCIKIT_LEARN or not plain or (multiclass and target.ndim > 1):
        return None
    loss, target = peers.SCIKIT_LEARN[job.name](), target.astype(pred.dtype)
    if job.name == "ExponentialLoss":
        target = np.maximum(target, 0)
    arrays = (target, pred) if multiclass else (target.ravel(), pred.ravel())

    def run():
        if job.value_alone:
            return loss.loss(*arrays, n_threads=THREADS).mean()
        values, grad = loss.loss_gradient(*arrays, n_threads=THREADS)
        return values.mean(), grad

    return run


# Each function below takes a job and a side, and gives that side's name and its runner.


def _with_mask(function, job):
    return function if job.where is None else lambda *x: function(*x[:-1], where=x[-1])


def _tensor(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(x)


def _criterion(job, ours):
    if not ours:
        return peers.in_torch(job)
    return "xploss", _with_mask(xploss.torch.module(job.loss), job)


def _training_step(criterion, tensors, trained):
    leaves = [tensors[index].requires_grad_() for index in trained]

    def run():
        value = criterion(*tensors)
        value.backward()
        grad = leaves[0].grad
        for leaf in leaves:
            leaf.grad = None
        return value.detach(), grad

    return run


def in_eager_torch(job, ours, wrap=lambda function: function):
    (name, criterion), tensors = _criterion(job, ours), [*map(_tensor, job.arrays)]
    if job.value_alone:
        return name, functools.partial(wrap(criterion), *tensors)
    if job.vector is None:
        return name, _training_step(wrap(criterion), tensors, job.trained)

    def product(vector, pred, *others):
        if ours:
            return job.loss.hvp(pred, *others, vector=vector)
        slope = torch.func.grad(criterion)
        return torch.func.grad(lambda x: (slope(x, *others) * vector).sum())(pred)

    return name, functools.partial(wrap(product), _tensor(job.vector), *tensors)


def in_compiled_torch(job, ours):
    return in_eager_torch(job, ours, functools.partial(torch.compile, dynamic=False))


def in_jax(job, ours):
    if ours:
        name, function = "xploss", _with_mask(xploss.jax.function(job.loss), job)
    else:
        name, function = peers.in_jax(job)

    def product(pred, *arrays):
        *others, vector = arrays
        if ours:
            return job.loss.hvp(pred, *others, vector=vector)
        return jax.jvp(lambda x: jax.grad(function)(x, *others), [pred], [vector])[1]

    def step(*arrays):
        value, grads = jax.value_and_grad(function, job.trained)(*arrays)
        return value, *grads

    with jax.enable_x64(job.inputs[0].dtype == "float64"):
        arrays = [jax.numpy.array(x) for x in (*job.arrays, job.vector) if x is not None]
        chosen = function if job.value_alone else step if job.vector is None else product
        compiled = jax.jit(chosen).lower(*arrays).compile()

    def run():
        results = compiled(*arrays)
        (results[0] if chosen is step else results).block_until_ready()
        return results

    return name, run


def in_torch_func(job, ours):
    (name, criterion), tensors = _criterion(job, ours), [*map(_tensor, job.arrays)]
    step = torch.func.grad_and_value(criterion)
    return name, lambda: step(*tensors)[::-1]


class Tagged(torch.Tensor):
    """A subclass that is plain memory."""


def on_a_subclass(job, ours):
    def wrap(criterion):
        return lambda pred, *others: criterion(pred.as_subclass(Tagged), *others)

    return in_eager_torch(job, ours, wrap)


def with_new_sizes(job, ours):
    """Each call has a batch size that is not in our cache."""
    (name, criterion), tensors = _criterion(job, ours), [*map(_tensor, job.arrays)]
    most = len(tensors[0])
    sizes = itertools.cycle(range(most, most * 2 // 3, -1))

    def run():
        if (size := next(sizes)) == most:
            fused._compile.cache_clear()
        return _training_step(criterion, [x[:size] for x in tensors], job.trained)()

    return name, run


def without_kernels(route):
    """The plain path, which other devices and exported models take."""

    def switched(job, ours):
        with xploss.use_kernels(False):
            name, run = route(job, ours)
        return name, functools.partial(_switched_off, run) if ours else run

    return switched


def _switched_off(run):
    with xploss.use_kernels(False):
        return run()


def floor(job):
    """Threads that read each input of the prediction's size, and fill a fresh array like it."""
    large = [x for x in job.inputs if x.shape == job.inputs[0].shape]
    arrays = [x.reshape(-1).view(f"u{x.itemsize}") for x in large]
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
