"""Calls that between them take every path through the emitter."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import xploss


class Layout(NamedTuple):
    name: str
    loops: str
    """What `explain` says of it."""
    loss: xploss.Loss
    make: Callable
    """Gives the inputs and the keywords."""

    def __str__(self):
        return self.name


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(scale=2, size=shape).astype(dtype)


def pair(*shape, dtype="float32", view=lambda x: x, **keywords):
    return [view(normal(*shape, dtype=dtype, seed=seed)) for seed in (0, 1)], keywords


def classes(*shape, axis=-1, dtype="float32", view=lambda x: x, **keywords):
    logits = view(normal(*shape, dtype=dtype))
    labels = np.random.default_rng(1).integers(logits.shape[axis], size=logits.sum(axis).shape)
    return [logits, labels], keywords


class LogSumSquares(xploss.Rowwise):
    """It has each kind of row reduction, in three passes."""

    inputs = (xploss.Input("pred"), xploss.Input("target", xploss.Domain(ge=-100)))

    def formula(self, xp, pred, target):
        return xp.log(xploss.special.row_sum(xp, self._scaled(xp, pred - target) ** 2))

    def derivative(self, xp, pred, target):
        scaled = self._scaled(xp, pred - target)
        return scaled / xploss.special.row_sum(xp, scaled**2)

    def _scaled(self, xp, r):
        return r / xp.max(xp.abs(r), axis=-1, keepdims=True)


MSE, CE = xploss.MSELoss(), xploss.CrossEntropyLoss(label_smoothing=0.25)
GRID, THREAD = "a grid-stride loop", "a thread per row"
WARP, BLOCK = "a warp per row", "a block per row"


def weighted(count, **options):
    return xploss.CrossEntropyLoss(np.linspace(0.5, 2, count), **options)


LAYOUTS = [
    Layout("elements", GRID, MSE, lambda: pair(2500 + 3)),
    Layout("elements-one-block", GRID, MSE, lambda: pair(403)),
    Layout("elements-unaligned", GRID, MSE, lambda: pair(403, view=lambda x: x[1:])),
    Layout("elements-reversed", GRID, MSE, lambda: pair(9, 7, 5, view=lambda x: x[::-2, 1:, ::2])),
    Layout(
        "elements-bfloat16-beside-float32",
        GRID,
        MSE,
        lambda: ([normal(403, dtype=ml_dtypes.bfloat16), normal(403, seed=1)], {}),
    ),
    Layout(
        "elements-weights-and-mask",
        GRID,
        MSE.replace(reduction="none"),
        lambda: pair(37, 3, 5, sample_weight=normal(37, 1, 5) ** 2, where=normal(37, 3, 5) > -1),
    ),
    Layout(
        "elements-labels",
        GRID,
        xploss.MarginLoss(),
        lambda: classes(41, 3, dtype="float64", sample_weight=normal(41) ** 2),
    ),
    Layout("thread", THREAD, weighted(3, ignore_index=1), lambda: classes(300, 3)),
    Layout("thread-across", THREAD, CE.replace(axis=1), lambda: classes(3, 5, 11, axis=1)),
    Layout("warp", WARP, weighted(301), lambda: classes(11, 301)),
    Layout("warp-float16", WARP, CE, lambda: classes(3, 301, dtype="float16")),
    Layout("warp-across", WARP, CE.replace(axis=0), lambda: classes(70, 3, axis=0)),
    Layout(
        "warp-two-row-loops",
        WARP,
        xploss.SumSquaredErrorLoss(reduction="none"),
        lambda: ([normal(3, 9, 7), normal(3, 9, 8, seed=1)[..., 1:]], {}),
    ),
    Layout("block", BLOCK, CE, lambda: classes(3, 2051)),
    Layout("block-unaligned", BLOCK, CE, lambda: classes(2, 2052, view=lambda x: x[:, 1:])),
    Layout("block-float64", BLOCK, LogSumSquares(), lambda: pair(2, 2051, dtype="float64")),
    Layout(
        "block-even-parts",
        BLOCK,
        xploss.DiceLoss(),
        lambda: ([abs(normal(1, 2**17 + 2, 5, seed=x)).clip(max=1)[..., 1:] for x in (0, 1)], {}),
    ),
    Layout("block-parts", BLOCK, LogSumSquares(), lambda: pair(2**19 + 5)),
]

ONE_OF_EACH_SHAPE = ("elements-reversed", "thread", "warp-float16", "block-unaligned")


def with_long_rows(case, length):
    """A case's loss and inputs, repeated to this length along a row axis or else the last axis."""
    inputs, ndim = case.sample(), len(case.shape)
    if case.has_components:  # their number is fixed
        return case.loss, inputs
    axis = (case.row_axes(ndim) or (ndim - 1,))[-1]

    def repeated(x, axis):
        return np.take(x, np.arange(length), axis, mode="wrap")

    parameters = {
        name: repeated(value, -1)
        for name, declared in case.loss._spec.parameters.items()
        if isinstance(value := getattr(case.loss, name, None), np.ndarray)
        and (declared.per_class or (axis == ndim - 1 and not case.loss._has_rows))
    }
    inputs = [repeated(x, axis) if x.shape == case.shape else x for x in inputs]
    return case.loss.replace(**parameters), inputs
