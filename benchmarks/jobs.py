"""Draws the job of one case: a loss, and inputs of an odd shape."""

import functools
import math
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

import xploss
from tests.support.case import sample_domain
from xploss._plan.definition import Definition

LOSSES = sorted(
    name
    for name in xploss.__all__
    if (name.endswith("Loss") and name != "Loss") or name in ("LinearHead", "Segmentation")
)
DENSE = "CrossEntropyLoss, dense"

SHORT_ROWS, AXIS_1, HALF, MASK, VALUE, HVP, FLOAT64 = VARIANTS = (
    "short rows",
    "classes on axis 1",
    "half precision",
    "a mask",
    "the value alone",
    "hvp",
    "float64",
)

_SETTINGS = {
    "CoxLoss": {"ties_method": "breslow"},  # which the plain formula is
    "ExpectileLoss": {"expectile_alpha": 0.8},
    "LpLoss": {"p": 1.5},
    "SSIMLoss": {"channel_axis": 1},
    "LinearHead": {"loss": xploss.CrossEntropyLoss()},
}
OF_PRODUCTS = ("CLIPLoss", "InfoNCELoss", "LinearHead", "NTXentLoss", "SigLIPLoss", "SupConLoss")
OF_PRODUCTS += ("ArcFaceLoss", "CosFaceLoss")
_OF_PIXELS = ("DiceCELoss", "DiceFocalLoss", "GeneralizedDiceLoss", "LovaszSoftmaxLoss")
_OF_PIXELS += ("Segmentation",)
_WITHOUT_UNITS = ("CTCLoss", "CoxLoss", "OrdinalLoss", "PairwiseLogisticLoss", "RMSELoss")
_WITHOUT_UNITS += ("SSIMLoss",)
"""Their peers give no plain mean of values that could be masked."""
_MOST_ELEMENTS = 2**24


class Job(NamedTuple):
    loss: Definition
    inputs: list[np.ndarray]
    where: np.ndarray | None = None
    vector: np.ndarray | None = None
    """If given, the job is the Hessian's product with it."""
    value_alone: bool = False

    @property
    def name(self):
        return type(self.loss).__name__

    @property
    def arrays(self):
        """What a function of the job takes."""
        return self.inputs if self.where is None else [*self.inputs, self.where]

    @property
    def on_axis_1(self):
        return 1 in (getattr(self.loss, "axis", None), getattr(self.loss, "class_axis", None))

    @property
    def trained(self):
        """The indices of the inputs whose gradient is wanted."""
        both = self.name in OF_PRODUCTS and self.inputs[1].ndim == 2
        return (0, 1) if both else (0,)


def loss_named(name):
    return getattr(xploss, name.partition(",")[0])(**_SETTINGS.get(name, {}))


def variants_of(name):
    """Those that mean something for this loss."""
    loss = loss_named(name)
    has_rows = isinstance(loss, xploss.Rowwise) and not loss.inputs[0].components
    applies = {
        SHORT_ROWS: (has_rows or isinstance(loss, xploss.Pooled))
        and name not in (*_OF_PIXELS, "CapsuleMarginLoss", "CoxLoss", "RMSELoss"),
        AXIS_1: has_rows or name in _OF_PIXELS,
        HALF: name not in ("CTCLoss", "CoxLoss"),
        MASK: name not in (*OF_PRODUCTS, *_WITHOUT_UNITS),
        HVP: name not in (*OF_PRODUCTS, "CTCLoss", "LovaszSoftmaxLoss", "SSIMLoss"),
    }
    return [variant for variant in VARIANTS if applies.get(variant, True)]


def generator(*key):
    """The same in every process."""
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw(name, size, variant, seed, row=None):
    """A job of about `size` elements, in rows of a drawn length unless `row` is given."""
    rng, loss = generator(name, size, variant, seed), loss_named(name)
    if name != "LinearHead":
        loss = loss.replace(reduction="mean")
    if variant == AXIS_1:
        loss = loss.replace(**{"class_axis" if name in _OF_PIXELS else "axis": 1})
    if variant == SHORT_ROWS:
        row = log_uniform(rng, 2, 30)
    row = row or log_uniform(rng, *((11, 60) if size < 10_000 else (40, min(3000, size // 50))))
    inputs = _inputs(name, loss, size, row, rng)

    dtype = {HALF: rng.choice([np.float16, ml_dtypes.bfloat16]), FLOAT64: np.float64}.get(variant)
    if dtype:
        inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in inputs]
    job, pred = Job(loss, inputs, value_alone=variant == VALUE), inputs[0]
    if variant == MASK:
        units = loss.replace(reduction="none")(*inputs).shape
        where = rng.random(units, "float32") < 0.9
        where.flat[0] = True
        return job._replace(where=where)
    return job._replace(vector=_numbers(xploss.Domain(), pred.shape, 9)) if variant == HVP else job


def _inputs(name, loss, size, row, rng):
    def real(*shape, seed=0):
        return _numbers(xploss.Domain(), shape, seed)

    if name in OF_PRODUCTS:  # whose size is that of the scores
        count, features = round(size**0.5), log_uniform(rng, 32, 256)
        if "classes" in loss.inputs[1].axes:
            count, classes = max(count // 3, 2), count * 3
            weight = real(classes, features, seed=1) / features**0.5
            return [real(count, features), weight, rng.integers(classes, size=count)]
        if loss.inputs[1].integer:
            return [real(count, features), rng.permutation(count) % (count // 4)]
        return [real(count, features), real(count, features, seed=1)]
    if name == "CTCLoss":
        classes, frames = min(row, 200), min(log_uniform(rng, 80, 400), size // 50)
        samples, length = max(size // (classes * frames), 1), frames // 5
        logits = real(frames, samples, classes)
        log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        lengths = [np.full(samples, x) for x in (frames, length)]
        return [log_probs, rng.integers(1, classes, (samples, length)), *lengths]

    if name == "SSIMLoss":
        side = max(min(log_uniform(rng, 60, 400), int((size / 3) ** 0.5)), 12)
        shape = max(size // (3 * side**2), 1), 3, side, side
        return [_numbers(xploss.Domain(ge=0, le=1), shape, seed) for seed in (0, 1)]

    shape = _shape(name, loss, size, row, rng)
    rows = loss._row_axes(len(shape)) or ()
    units = tuple(length for axis, length in enumerate(shape) if axis not in rows)
    takes_labels = isinstance(loss, xploss.Multiclass) or name in (*_OF_PIXELS, "OrdinalLoss")
    inputs = [
        _numbers(item.domain, units if item.per_row else shape, seed)
        for seed, item in enumerate(loss.inputs)
        if not item.optional
    ]
    if name == DENSE:
        inputs[1] = inputs[1] / inputs[1].sum(loss.axis, keepdims=True)
    elif takes_labels and name != "GeneralizedDiceLoss":
        axis = loss.class_axis if name in _OF_PIXELS else loss.axis
        inputs[1] = rng.integers(shape[axis], size=np.delete(shape, axis))
    elif isinstance(loss, xploss.BoxIoULoss):
        inputs = [np.hstack([a, a + abs(b)]) for a, b in (np.hsplit(x, 2) for x in inputs)]
    elif name == "AFTLoss":  # observed, within an interval, or censored
        lower = np.exp(real(*shape, seed=1) / 4)
        inputs = [inputs[0] / 4, lower, lower * rng.choice(np.float32([1, 2, np.inf]), shape)]
    elif name == "CoxLoss":
        inputs[2] = (inputs[2] > 0).astype("float32")
    elif name == "NegativeBinomialNLLLoss":
        inputs = [inputs[0] / 3, np.round(3 * inputs[1])]
    elif loss.inputs[0].components:
        inputs[0] = inputs[0] / 3
    return inputs


def _shape(name, loss, size, row, rng):
    if components := loss.inputs[0].components:
        return size // len(components), len(components)
    if name == "CoxLoss":
        return (size,)
    if name == "PairwiseLogisticLoss":  # whose size is that of the pairs
        row = min(row, log_uniform(rng, 20, 150))
        return max(size // row**2, 1), row
    if name in _OF_PIXELS:
        samples, classes = log_uniform(rng, 2, 16), log_uniform(rng, 3, 24)
        pixels = size // (samples * classes)
        return (samples, classes, pixels) if loss.class_axis == 1 else (samples, pixels, classes)
    if name == "CapsuleMarginLoss":
        row = 16 if row == 1000 else log_uniform(rng, 8, 32)
        shape = size // (10 * row), 10, row
        return (shape[0], row, 10) if loss.axis == 1 else shape
    if name == "OrdinalLoss":
        row = min(row, log_uniform(rng, 3, 12))
    if getattr(loss, "axis", None) == 1:
        samples, classes = log_uniform(rng, 2, 16), min(row, log_uniform(rng, 3, 150))
        return samples, classes, size // (samples * classes)
    return size // row, row


def _numbers(domain, shape, seed):
    return _pool(domain, seed)[: math.prod(shape)].reshape(shape)


@functools.cache
def _pool(domain, seed):
    numbers = sample_domain(domain, np.random.default_rng(seed), _MOST_ELEMENTS).astype("float32")
    return np.where(numbers == 0, -1, numbers) if domain.among else numbers  # the peers need ±1
