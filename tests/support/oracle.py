"""Exact values and derivatives from a case's mpmath definition, with the error that each may have.

Derivatives are central differences at a precision far beyond float64, so they owe nothing to the
closed forms under test. They are meaningless exactly on a kink.
"""

import dataclasses
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

from xploss._core.fields import Parameter, declarations


class Exact(NamedTuple):
    """Arrays of mpmath numbers."""

    value: np.ndarray
    scale: np.ndarray
    """(1 + κ) times the value's size."""

    def errors(self, got):
        """The error of each result in units of (1 + κ) eps, of which the contract allows 8."""
        info = np.finfo(got.dtype)

        def error(got, value, scale):
            if abs(value) > float(info.max) * (1 - 8 * float(info.eps)):
                return 0.0  # not representable, so nothing is promised
            gap = abs(mpf(float(got)) - value)
            if gap == 0 or (abs(value) < float(info.tiny) and abs(got) <= info.tiny):
                return 0.0
            return float(gap / (scale * float(info.eps))) if scale and np.isfinite(got) else np.inf

        assert got.shape == self.value.shape
        return np.vectorize(error, otypes=[float])(got, self.value, self.scale)


def assert_within_contract(got, exact, label=""):
    errors = exact.errors(got)
    worst = np.unravel_index(np.argmax(errors), errors.shape)
    want = mp.nstr(exact.value[worst], 17)
    assert errors[worst] <= 8, (
        f"{label}: {got[worst]!r} for {want}, {errors[worst]:.3g} (1 + κ) eps"
    )


def exact_outputs(case, inputs, vector, *, bits=400):
    """The per-unit "value", each input's gradient under its name, the "hessian" and the "hvp"."""
    loss, shape = case.loss, inputs[0].shape
    row_axes = case.row_axes(len(shape))
    unit_axes = [axis for axis in range(len(shape)) if axis not in row_axes]
    has_rows = loss._row_axes(len(shape)) is not None

    def to_units(array):
        """One line for each unit."""
        moved = np.transpose(np.broadcast_to(array, shape), [*unit_axes, *row_axes])
        return moved.reshape(np.prod(case.unit_shape(shape), dtype=int), -1)

    def from_units(lines, per_row):
        if per_row:
            return lines.reshape(case.unit_shape(shape))
        order = [*unit_axes, *row_axes]
        return np.transpose(lines.reshape([shape[axis] for axis in order]), np.argsort(order))

    arrays, is_list, discrete = {"vector": to_units(vector)}, {}, set()
    units = len(arrays["vector"])
    for item, array in zip(loss.inputs, case.dense(inputs), strict=True):
        padded = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
        arrays[item.name] = array.reshape(units, 1) if item.per_row else to_units(padded)
        is_list[item.name] = has_rows and not item.per_row
        if item.domain.among or (item.domain.overshoots and item is not loss.inputs[0]):
            discrete.add(item.name)
    for name, declared in declarations(loss).items():
        if isinstance(declared, Parameter) and (value := getattr(loss, name)) is not None:
            is_list[name] = has_rows and declared.per_class
            arrays[name] = np.tile(value, (units, 1)) if is_list[name] else to_units(value)[:, :1]

    with mp.workprec(bits):
        results = [
            _Unit(
                case, {k: [mpf(float(x)) for x in v[unit]] for k, v in arrays.items()}, is_list
            ).exact(discrete)
            for unit in range(units)
        ]
    per_row = {"value"} | {item.name for item in loss.inputs if item.per_row}
    outputs = {}
    for name in results[0]:
        pairs = np.array([result[name] for result in results], dtype=object)
        outputs[name] = Exact(*(from_units(pairs[..., part], name in per_row) for part in (0, 1)))
    for item, array in zip(loss.inputs, inputs, strict=True):
        if item.name in outputs and outputs[item.name].value.shape != array.shape:
            outputs[item.name] = Exact(*(_sum_to(x, array.shape) for x in outputs[item.name]))
    return outputs


def _sum_to(array, shape):
    padded = shape + (1,) * (array.ndim - len(shape))
    return array.sum(axis=tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


class _Unit:
    def __init__(self, case, numbers, is_list):
        self.case = case
        self.numbers = numbers
        self.is_list = is_list
        self.names = [item.name for item in case.loss.inputs]
        self.options = {f.name: getattr(case.loss, f.name) for f in dataclasses.fields(case.loss)}
        # Three differences are nested, and each costs as many bits as its step has.
        self.relative_step = mpf(2) ** -min(mp.prec // 5, 100)

    def exact(self, discrete):
        """For each output, a (value, scale) pair per element."""
        outputs = self.outputs(self.numbers)
        scales = {name: [abs(x) for x in values] for name, values in outputs.items()}
        for name, values in self.numbers.items():
            for index, x in enumerate(values):
                if x == 0 or (name in discrete and abs(x) == 1):
                    continue
                step = self.relative_step * 2**20
                moved = self.outputs(_moved(self.numbers, name, {index: x * step}))
                for output, scale in scales.items():
                    for i, (new, old) in enumerate(
                        zip(moved[output], outputs[output], strict=True)
                    ):
                        scale[i] += abs(new - old) / step
        return {name: list(zip(outputs[name], scales[name], strict=True)) for name in outputs}

    def value(self, numbers):
        seen = {k: v if self.is_list[k] else v[0] for k, v in numbers.items() if k != "vector"}
        settings = SimpleNamespace(**{**self.options, **seen})
        return mpf(self.case.reference(settings, *(seen[name] for name in self.names)))

    def step(self, name, index):
        values = self.numbers[name]
        return self.relative_step * (abs(values[index]) or min(max(map(abs, values)), 1) or 1)

    def slope(self, numbers, name, index):
        step = self.step(name, index)
        up, down = (self.value(_moved(numbers, name, {index: h})) for h in (step, -step))
        return _difference(up, down) / (2 * step)

    def outputs(self, numbers):
        first = self.names[0]
        indices = range(len(numbers[first]))
        outputs = {"value": [self.value(numbers)]}
        for name in self.case.real_inputs:
            outputs[name] = [self.slope(numbers, name, i) for i in range(len(numbers[name]))]

        def curvature(i, j):
            steps = self.step(first, i), self.step(first, j)
            corners = [
                self.value(
                    _moved(_moved(numbers, first, {i: a * steps[0]}), first, {j: b * steps[1]})
                )
                for a, b in ((1, 1), (-1, -1), (1, -1), (-1, 1))
            ]
            return _difference(sum(corners[:2]), sum(corners[2:])) / (4 * steps[0] * steps[1])

        hessian = {(i, j): curvature(i, j) for i in indices for j in indices if i <= j}
        outputs["hessian"] = [hessian[i, i] for i in indices]
        outputs["hvp"] = [
            sum(hessian[min(i, j), max(i, j)] * numbers["vector"][j] for j in indices)
            for i in indices
        ]
        return outputs


def _moved(numbers, name, changes):
    return {**numbers, name: [x + changes.get(i, 0) for i, x in enumerate(numbers[name])]}


def _difference(a, b):
    """a − b, or 0 if that is only mpmath's own rounding."""
    return mpf(0) if abs(a - b) <= (abs(a) + abs(b)) * mp.eps * 2**12 else a - b
