"""Draws a call of a case's loss: its shape, settings, dtypes, weights, layouts and method."""

import contextlib
import dataclasses
import math

import numpy as np

import xploss
from tests.fuzz.layouts import lay_out
from tests.support.case import sample_domain

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257]
LONG_SIZES = [1023, 1025, 4097, 32769, 70001, 2**19 - 1, 2**19, 2**19 + 33]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
SPECIAL = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-42, 1e30, -1e30, 1.0]
METHODS = ["__call__", "grad", *["value_and_grad"] * 2, "grad_and_hessian", "hvp", "sum_and_weight"]


@dataclasses.dataclass
class Call:
    loss: xploss.Loss
    method: str
    inputs: list
    arrays: dict
    """The keywords that hold arrays."""
    options: dict
    cancelling: float
    """The size of the terms for which its accuracy bound allows, if it has such a bound."""

    def run(self, convert=lambda x: x, **keywords):
        arrays = {name: convert(x) for name, x in self.arrays.items()}
        method = getattr(self.loss, self.method)
        return method(*map(convert, self.inputs), **arrays, **self.options, **keywords)

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{x.shape}/{x.strides}" if isinstance(x, np.ndarray) else repr(x)

        def listed(named):
            return [f"{name}={brief(x)}" for name, x in named.items()]

        settings = ", ".join(listed({x: getattr(self.loss, x) for x in self.loss._declared}))
        arguments = ", ".join([*map(brief, self.inputs), *listed(self.arrays | self.options)])
        return f"{type(self.loss).__name__}({settings}).{self.method}({arguments})"


class Draw:
    """`special` is the share of calls with infinite, NaN, huge or subnormal inputs."""

    def __init__(self, rng, case, special):
        self.rng, self.case = rng, case
        self.dtype = self.pick(["float16", *["float32", "float64"] * 4])
        self.tidy, self.special = self.chance(0.25), self.chance(special)
        self.shape = self._shape()
        self.labels = bool(self.shape) and self.chance(0.8 if case.labels else 0.3)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, share):
        return self.rng.random() < share

    def call(self):
        """Draws again where the settings do not go together. None if they never do."""
        for _ in range(30):
            with contextlib.suppress(ValueError):
                return self._call()
        return None

    def _call(self):
        loss = self.case.loss.replace(**self._options())
        self.rows = loss._row_axes(len(self.shape)) or ()
        if count := len(loss.inputs[0].components):
            self.shape = tuple(
                count if axis in self.rows else n for axis, n in enumerate(self.shape)
            )
        by_row = self.rows[0] if isinstance(loss, xploss.Multiclass) else -1
        self.class_axis = getattr(loss, "class_axis", by_row)
        self.units = tuple(n for axis, n in enumerate(self.shape) if axis not in self.rows)
        settings = loss._replaceable_settings()
        own = {path.rpartition(".")[2]: x for path, x in self._parameters(loss)}
        loss = loss.replace(**{name: x for name, x in own.items() if name in settings})

        inputs = [self._input(loss, item) for item in self.case.inputs]
        arrays, method, options = dict(self._weights(loss)), self.pick(METHODS), {}
        if method == "hvp":
            arrays["vector"] = self.rng.normal(size=self.shape).astype(self.dtype)
        elif method in ("grad", "value_and_grad"):
            pairs = zip(self.case.inputs, inputs, strict=True)
            first, *others = [item.name for item, x in pairs if x.dtype.kind == "f"]
            others = [name for name in others if name not in self.case.constant]
            options["wrt"] = (first, *(name for name in others if self.chance(0.4)))
        inputs = [lay_out(self.rng, x, tidy=self.tidy) for x in inputs]
        arrays = {name: lay_out(self.rng, x, tidy=self.tidy) for name, x in arrays.items()}
        count = max(math.prod(self.units), 1) if loss.reduction.endswith("mean") else 1
        may_cancel = self.case.terms or not self.case.can("bound")
        return Call(loss, method, inputs, arrays, options, 1 / count if may_cancel else 0)

    def _shape(self):
        rank = max(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5]), self.case.loss._has_rows)
        shape = [self.pick(SIZES) for _ in range(rank)]
        most, long_axis = 20_000 if self.chance(0.85) else 300_000, None
        if rank and self.chance(0.1):
            most, long_axis = 1_200_000, self.rng.integers(rank)
            shape[long_axis] = self.pick(LONG_SIZES)
        if self.case.loss.longest_row:  # its time grows with the square
            most, long_axis = 3000, None
        while math.prod(shape) > most:
            if (axis := self.rng.integers(rank)) != long_axis:
                shape[axis] = max(shape[axis] // 4, 1)
        if rank and self.chance(0.02):
            shape[self.rng.integers(rank)] = 0
        return tuple(shape)

    def _options(self):
        loss, rank, options = self.case.loss, len(self.shape), {}
        for name, declared in loss._declared.items():
            if name.endswith("axis") and rank:
                options[name] = int(self.rng.integers(-rank, rank)) if self.chance(0.6) else -1
                if name == "axis" and isinstance(loss, xploss.Pooled) and self.chance(0.7):
                    some = self.rng.permutation(rank)[: self.rng.integers(1, rank + 1)]
                    options[name] = self.pick([None, tuple(some.tolist())])
            elif name == "ignore_index" and self.labels and self.chance(0.3):
                options[name] = self.pick([-100, 0, 255, -1])
            elif getattr(declared, "choices", ()) and self.chance(0.6):
                options[name] = self.pick(declared.choices)
        return options

    def _parameters(self, loss):
        for name, declared in loss._spec.parameters.items():
            if declared.per_class:
                weights = self._numbers(
                    declared.domain, self.shape[getattr(loss, "class_axis", self.rows[0])]
                )
                yield name, weights if self.chance(0.5) else None
            elif self.chance(0.7) or isinstance(getattr(loss, name, None), np.ndarray):
                space = self.units if loss._has_rows else self.shape
                size = space[self.rng.integers(len(space) + 1) :] if self.chance(0.4) else ()
                yield name, self._numbers(declared.domain, self._thinned(size))

    def _numbers(self, domain, size):
        return np.asarray(sample_domain(domain, self.rng, size), "float32")

    def _thinned(self, size):
        return tuple(1 if self.chance(0.25) else n for n in size)

    def _input(self, loss, item):
        size = list(self.units if item.per_row else self.shape)
        is_first = item.name == loss.inputs[0].name
        if item.classes and self.labels and size:
            count = size.pop(self.class_axis)
            return self._labels(count + item.ordered, size, loss.ignore_index)
        if item.integer:
            return self.rng.integers(4, size=size).astype(self.pick(INTEGERS))
        if item.broadcasts is True and self.chance(0.5):
            size = self._thinned(size[: self.rng.integers(len(size) + 1)])
        x, dtype = self._numbers(item.domain, size), self.dtype
        if item.domain.among:
            dtype = self.pick([dtype, "int8", "int64", "bool"])
        elif not is_first and self.chance(0.2):
            dtype = self.pick(FLOATS)
        elif not is_first and item.domain.bounds == (0, 1) and self.chance(0.3):
            x, dtype = np.asarray(x.round()), self.pick([dtype, "bool", "uint8", "int64"])
        for _ in range(3 if self.special and dtype in FLOATS and x.size else 0):
            if not item.domain.outside(value := self.pick(SPECIAL)):
                x.flat[self.rng.integers(x.size)] = value
        return x.astype(dtype)

    def _labels(self, count, size, ignore_index):
        limits = np.iinfo(self.pick(INTEGERS))
        usable = max(min(count, limits.max), 1)
        x = np.asarray(self.rng.integers(usable, size=size), limits.dtype)
        if ignore_index is not None and limits.min <= ignore_index <= limits.max:
            x[self.rng.random(size) < 0.2] = ignore_index
        if x.size and self.chance(0.15):
            bad = self.pick([limits.max, limits.min, count, 2**32, 2**32 + 1, 2**31, -1])
            x.flat[self.rng.integers(x.size)] = min(max(bad, limits.min), limits.max)
        return x

    def _weights(self, loss):
        def some_kept(by_element):
            leading = self.units[: self.rng.integers(len(self.units) + 1)]
            size = self._thinned(self.shape if by_element and self.chance(0.5) else leading)
            return np.asarray(self.rng.random(size) < 0.75)

        if self.chance(0.4):
            kept = some_kept(loss.weights_inside)
            weight = np.asarray(kept * self.rng.uniform(0.1, 4, kept.shape), "float32")
            yield "sample_weight", weight.astype(self.pick([self.dtype, "int32", *FLOATS]))
        if self.chance(0.4):
            dtype = self.pick([*["bool"] * 4, "uint8", "int64", "float32"])
            yield "where", some_kept(loss._masks_elements).astype(dtype)
