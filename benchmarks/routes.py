"""The ways in which people call a loss to train. Each gives ours and its peer, called alike."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

import xploss.jax
import xploss.torch
from benchmarks import peers
from benchmarks.runners import by_jax, by_torch
from xploss._backends import fused


class Route(NamedTuple):
    name: str
    shapes: list[tuple[int, int]]
    """The losses of `report.COMMON` run at each."""
    runners: Callable
    """Maps a loss and its inputs to our runner and the peer's, or None if it has no peer here."""
    every_loss: bool = True

    @property
    def usual_shape(self):
        return self.shapes[len(self.shapes) // 2]


class Tagged(torch.Tensor):
    """A subclass that is plain memory."""


def _in_jax(loss, inputs):
    if found := peers.in_jax(loss, inputs):
        return by_jax(xploss.jax.function(loss), inputs), {found[0]: by_jax(found[1], inputs)}
    return None


def _in_torch(runner):
    def both(loss, inputs):
        if (theirs := peers.in_torch(loss)) is None:
            return None
        torch.compiler.reset()
        return runner(peers.module_for(loss), inputs), {"torch": runner(theirs, inputs)}

    return both


def _compiled(criterion, inputs):
    return by_torch(torch.compile(criterion, dynamic=False), inputs)


def _by_func(criterion, inputs):
    step, tensors = torch.func.grad_and_value(criterion), [*map(torch.from_numpy, inputs)]
    return lambda: step(*tensors)[::-1]


def _as_subclass(criterion, inputs):
    return by_torch(lambda pred, *others: criterion(pred.as_subclass(Tagged), *others), inputs)


def _with_new_sizes(criterion, inputs):
    """Each call has a batch size that is not in our cache."""
    tensors, most = [*map(torch.from_numpy, inputs)], len(inputs[0])
    sizes = itertools.cycle(range(most, most * 2 // 3, -1))

    def run():
        if (size := next(sizes)) == most:
            fused._compile.cache_clear()
        pred, *others = (x[:size] for x in tensors)
        value = criterion(pred.requires_grad_(), *others)
        value.backward()
        return value.detach(), pred.grad

    return run


def _without_kernels(runners):
    """The plain path, which other devices and exported models take."""

    def both(loss, inputs):
        with xploss.use_kernels(False):
            found = runners(loss, inputs)

        def ours():
            with xploss.use_kernels(False):
                return found[0]()

        return found and (ours, found[1])

    return both


_LARGE = [(1024, 1000), (4096, 1000), (16384, 1000)]

ROUTES = [
    Route("jax.jit, 1M to 16M", _LARGE, _in_jax),
    Route("torch.compile, 1M to 16M", _LARGE, _in_torch(_compiled)),
    Route("torch.func.grad, 1M to 16M", _LARGE, _in_torch(_by_func)),
    Route("A tensor subclass, 1M to 16M", _LARGE, _in_torch(_as_subclass)),
    Route("Eager torch, 1M to 16M", _LARGE, _in_torch(by_torch)),
    Route(
        "Eager torch, 25,000 to 500,000",
        [(256, 100), (1024, 100), (512, 1000)],
        _in_torch(by_torch),
    ),
    Route("Eager torch, a new batch size on each call", [(1200, 100)], _in_torch(_with_new_sizes)),
    Route("Kernels off, jax.jit", _LARGE, _without_kernels(_in_jax), every_loss=False),
    Route(
        "Kernels off, eager torch", _LARGE, _without_kernels(_in_torch(by_torch)), every_loss=False
    ),
    Route("Eager torch, 128×10", [(128, 10)], _in_torch(by_torch)),
]
