"""Exact values and derivatives from a case's mpmath definition, with the error that each may have.

Derivatives are central differences at a precision far beyond float64, so they owe nothing to the
closed forms under test. Exactly on a kink they say nothing, and kinks have tests of their own.
"""

import collections
import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mpmath import mp, mpf

from tests.support.recorded import recorded
from xploss._loss.fields import declarations
from xploss._plan.declarations import Parameter

BOUND = 8
"""The contract's limit on an error, in units of (1 + κ) eps."""

MOST_SKIPPED, MOST_SKIPPED_OF_ONE_CASE = 0.03, 1 / 3
"""The shares of the results for hard inputs that may go unchecked, as the contract is silent."""

_STEP_BITS = 100
_CONDITION_STEP = mpf(2) ** -80


class Oracle:
    """The outputs of one call with `reduction="none"`.

    They are named "value", "hessian" and "hvp", and each gradient has its input's name.
    """

    def __init__(self, case, inputs, vector):
        self.case = case
        self.inputs = inputs
        self._shape = shape = inputs[0].shape
        self._row_axes = case.row_axes(len(shape))
        loss, has_rows = case.loss, case.loss._row_axes(len(shape)) is not None

        arrays, lists = {"vector": self._by_unit(vector)}, {"vector"}
        count = len(arrays["vector"])
        self._per_row = {"value"} | {item.name for item in loss.inputs if item.per_row}
        for item, array in zip(loss.inputs, case.dense(inputs), strict=True):
            padded = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
            arrays[item.name] = array.reshape(count, 1) if item.per_row else self._by_unit(padded)
            lists |= {item.name} if has_rows and not item.per_row else set()
        for name, declared in declarations(loss).items():
            if isinstance(declared, Parameter) and (value := getattr(loss, name)) is not None:
                if has_rows and declared.per_class:
                    arrays[name] = np.tile(value, (count, 1))
                    lists.add(name)
                else:
                    arrays[name] = self._by_unit(value)[:, :1]
        self.units = [
            _Unit(case, {k: [mpf(float(x)) for x in v[i]] for k, v in arrays.items()}, lists)
            for i in range(count)
        ]

    def _by_unit(self, array):
        """One line for each unit."""
        ends = range(-len(self._row_axes), 0)
        moved = np.moveaxis(np.broadcast_to(array, self._shape), self._row_axes, ends)
        return moved.reshape(math.prod(self.case.unit_shape(self._shape)), -1)

    def errors(self, name, got):
        """For each unit, its worst error in units of (1 + κ) eps, and a description of it."""
        info = np.finfo(got.dtype)
        if name in self._per_row:
            assert got.shape == self.case.unit_shape(self._shape)
            lines = got.reshape(-1, 1)
        elif got.shape == self._shape:
            lines = self._by_unit(got)
        else:
            return self._errors_of_sums(name, got, info)
        return [unit.error(name, line, info) for unit, line in zip(self.units, lines, strict=True)]

    def _errors_of_sums(self, name, got, info):
        """For the gradient of an input that a pointwise loss broadcast."""
        padded = got.shape + (1,) * (len(self._shape) - got.ndim)
        owners = self._by_unit(np.arange(got.size).reshape(padded))[:, 0]
        errors = []
        for index, result in enumerate(got.flat):
            units = [unit for unit, owner in zip(self.units, owners, strict=True) if owner == index]
            terms = [unit.exact(info)[name][0] for unit in units]
            value, scale = (mp.fsum(term[part] for term in terms) for part in (0, 1))
            promised = all(unit.promises(name, info) for unit in units)
            error = _error(result, value, scale, info) if promised else 0.0
            errors.append((error, f"{name} is {result!r} for {mp.nstr(value, 17)}"))
        return errors

    def assert_within_contract(self, name, got):
        error, description = max(self.errors(name, got))
        assert error <= BOUND, f"{error:.3g} (1 + κ) eps: {description}"

    def relieves(self, name):
        """Whether this output may be off by 8 eps of the largest of its terms."""
        return any(name in unit._largest_terms() for unit in self.units)

    def skipped(self, dtype):
        """For each exact result, whether anything would pass for it."""
        info = np.finfo(dtype)
        return [
            not (unit.promises(name, info) and _is_representable(value, info))
            for unit in self.units
            for name, results in unit.exact(info).items()
            for value, _ in results
        ]

    def assert_long_row_within_contract(self, number, name, got):
        """Checks one unit, at the first and last element whose prediction no other repeats."""
        unit, info = self.units[number], np.finfo(got.dtype)
        if name in self._per_row:
            line, indices = got.reshape(-1, 1)[number], [0]
        else:
            lone = [group[0] for group in unit.equal_elements if len(group) == 1]
            line, indices = self._by_unit(got)[number], [lone[0], lone[-1]]
        for index in indices:
            error, want = unit.error_in_long_row(name, index, line[index], info)
            assert error <= BOUND, f"{error:.3g} (1 + κ) eps: {name} is {line[index]} for {want}"


def _is_representable(value, info):
    return abs(value) <= mpf(float(info.max)) * (1 - BOUND * float(info.eps))


def _error(got, value, scale, info):
    if not _is_representable(value, info):
        return 0.0
    if abs(value) < float(info.tiny) and abs(got) <= info.tiny:
        return 0.0
    if not np.isfinite(got):
        return math.inf
    with mp.workprec(200):
        gap = abs(mpf(float(got)) - value)
        return 0.0 if gap == 0 else float(gap / (scale * float(info.eps))) if scale else math.inf


class _Unit:
    def __init__(self, case, numbers, lists):
        self.case = case
        self.numbers = numbers
        self.lists = lists
        self.names = [item.name for item in case.loss.inputs]
        self.options = {f.name: getattr(case.loss, f.name) for f in dataclasses.fields(case.loss)}
        self.labels = {
            item.name
            for item in case.loss.inputs[1:]
            if item.domain.among or item.domain.overshoots
        }
        self._exact = {}

    def __str__(self):
        return str({k: [float(x) for x in v] for k, v in self.numbers.items()})

    def promises(self, name, info):
        """False where the contract is silent: if pred − target is out of range, if the value is
        far out of range, and for a product with a Hessian that is."""
        pred, target = (self.numbers[name] for name in self.names[:2])
        gaps = [abs(p - t) for p, t in zip(pred, target, strict=False)]
        largest = mpf(float(info.max))
        return (
            all(gap == 0 or float(info.tiny) <= gap <= largest for gap in gaps)
            and abs(self.exact(info)["value"][0][0]) <= largest**2
            and (name != "hvp" or all(abs(h) <= largest for h, _ in self.exact(info)["hessian"]))
        )

    def error(self, name, got, info):
        if not self.promises(name, info):
            return 0.0, ""

        def worst(unit):
            pairs = zip(got, unit.exact(info)[name], strict=True)
            return max(_error(x, value, scale, info) for x, (value, scale) in pairs)

        error = worst(self)
        if error > BOUND:
            beside = [unit for unit in self._neighbours(info) if self._jumps_to(unit, name, info)]
            error = min([error, *map(worst, beside)])
        want = [mp.nstr(value, 17) for value, _ in self.exact(info)[name]]
        return error, f"{name} is {got.tolist()} for {want} at {self}"

    def error_in_long_row(self, name, index, got, info):
        """The error of one element, and its exact value.

        All of κ would take an evaluation for each element. Equal elements have equal terms in it,
        so they move together, and terms are added only until the error is within the bound.
        """

        def output(moved=None, group=()):
            def compute():
                values = list(self.numbers.get(moved, ()))
                for i in group:
                    values[i] *= 1 + _CONDITION_STEP
                return self._output(self.numbers | ({moved: values} if moved else {}), name, index)

            return recorded((self._long_key, name, index, moved, group), compute, bits=160)

        with mp.workprec(5 * _STEP_BITS):
            value = output()
            scale = abs(value)
            for moved, values in self.numbers.items():
                for group in self.equal_elements if len(values) > 1 else [[0]]:
                    wanting = _error(got, value, scale, info) > BOUND
                    if wanting and not self._is_label(moved, values[group[0]]):
                        scale += abs(output(moved, group) - value) / _CONDITION_STEP
            if _error(got, value, scale, info) > BOUND and name in (terms := self._largest_terms()):
                scale = max(scale, terms[name][index])
            return _error(got, value, scale, info), mp.nstr(value, 17)

    @functools.cached_property
    def equal_elements(self):
        """The row's indices, in groups within which every input and parameter is the same."""
        groups = collections.defaultdict(list)
        columns = zip(*(x for x in self.numbers.values() if len(x) > 1), strict=True)
        for index, column in enumerate(columns):
            groups[column].append(index)
        return list(groups.values())

    @functools.cached_property
    def _long_key(self):
        return hashlib.sha256(repr(self._key()).encode()).hexdigest()

    def _neighbours(self, info):
        """Units whose prediction and target differ from these by 2 ulp."""
        for signs in itertools.product((-1, 1), repeat=2):
            numbers = dict(self.numbers)
            for name, sign in zip(self.names, signs, strict=False):
                with mp.workprec(200):
                    factor = 1 + sign * mpf(float(info.eps))
                    numbers[name] = [
                        x if self._is_label(name, x) else x * factor for x in numbers[name]
                    ]
            yield _Unit(self.case, numbers, self.lists)

    def _jumps_to(self, other, name, info):
        """Whether the exact output changes by far more than its condition explains."""
        pairs = zip(self.exact(info)[name], other.exact(info)[name], strict=True)
        return any(abs(a - b) > 100 * float(info.eps) * scale for (a, scale), (b, _) in pairs)

    def _is_label(self, name, x):
        return x == 0 or (name in self.labels and abs(x) == 1)

    def exact(self, info):
        """For each output and element, its value and (1 + κ) times its size."""
        spread = max(abs(mp.mag(x)) for values in self.numbers.values() for x in values if x)
        # Enough to see the smallest result beside the largest, through three nested differences.
        wide = spread > 4 or self.case.steep
        bits = 5 * _STEP_BITS + (3 * spread + 2 * info.maxexp if wide else 0)
        if bits not in self._exact:
            with mp.workprec(bits):
                self._exact[bits] = recorded(self._key(), self._with_conditions, bits=80)
        return self._exact[bits]

    def _key(self):
        """The value tells apart two definitions that one source makes from other constants."""
        value = self._value(self.numbers)
        with mp.workprec(80):  # in binary, since its exponent can be vast
            value = [*map(int, (+value)._mpf_)]
        definition = str(self.case), _sources(self.case.reference), value
        roles = self.names, self.case.real_inputs, sorted(self.lists), sorted(self.labels)
        numbers = {name: [*map(float, x)] for name, x in self.numbers.items()}
        shifts = [
            float(x - float(x)) for x in self.numbers[self.names[0]] + self.numbers[self.names[1]]
        ]
        return mp.prec, definition, roles, self.options, numbers, shifts

    def _with_conditions(self):
        outputs = self._outputs(self.numbers)
        scales = {name: [abs(x) for x in values] for name, values in outputs.items()}
        for name, values in self.numbers.items():
            for index, x in enumerate(values):
                if not self._is_label(name, x):
                    step = _CONDITION_STEP * min(abs(x), 1)
                    moved = self._outputs(_moved(self.numbers, name, index, step))
                    for output, scale in scales.items():
                        for i, old in enumerate(outputs[output]):
                            scale[i] += abs(x * (moved[output][i] - old)) / step
        for name, terms in self._largest_terms().items():
            scales[name] = list(map(max, scales[name], terms))
        return {name: list(zip(outputs[name], scales[name], strict=True)) for name in outputs}

    def _largest_terms(self):
        terms = self._call(self.case.terms, self.numbers) if self.case.terms else {}
        if matrix := terms.get("hessian"):
            vector = self.numbers["vector"]
            terms["hessian"] = [row[i] for i, row in enumerate(matrix)]
            terms["hvp"] = [max(map(lambda x, v: abs(x * v), row, vector)) for row in matrix]
        return terms

    def _value(self, numbers):
        return mpf(self._call(self.case.reference, numbers))

    def _call(self, function, numbers):
        seen = {k: v if k in self.lists else v[0] for k, v in numbers.items()}
        settings = SimpleNamespace(**{**self.options, **seen})
        return function(settings, *(seen[name] for name in self.names))

    def _step(self, name, index):
        values = self.numbers[name]
        size = abs(values[index]) or min(filter(None, map(abs, values)), default=1)
        return mp.ldexp(min(size, 1), -_STEP_BITS)

    def _slope(self, numbers, name, index):
        step = self._step(name, index)
        up, down = (self._value(_moved(numbers, name, index, h)) for h in (step, -step))
        return _difference(up, down) / (2 * step)

    def _curvature(self, numbers, i, j):
        first = self.names[0]
        a, b = self._step(first, i), self._step(first, j)
        corners = [
            self._value(_moved(_moved(numbers, first, i, da), first, j, db))
            for da, db in ((a, b), (-a, -b), (a, -b), (-a, b))
        ]
        return _difference(sum(corners[:2]), sum(corners[2:])) / (4 * a * b)

    def _output(self, numbers, name, index):
        """One element, at a cost that does not grow with the square of the row's length."""
        first, step = self.names[0], mp.ldexp(1, -_STEP_BITS)
        if name == "value":
            return self._value(numbers)
        if name == "hessian":
            return self._curvature(numbers, index, index)
        if name != "hvp":
            return self._slope(numbers, name, index)
        pairs = list(zip(numbers[first], numbers["vector"], strict=True))
        up, down = (
            self._slope(numbers | {first: [x + h * v for x, v in pairs]}, first, index)
            for h in (step, -step)
        )
        return mp.chop(up - down, mp.ldexp(1, -3 * _STEP_BITS)) / (2 * step)

    def _outputs(self, numbers):
        indices = range(len(numbers[self.names[0]]))
        outputs = {"value": [self._value(numbers)]}
        for name in self.case.real_inputs:
            outputs[name] = [self._slope(numbers, name, i) for i in range(len(numbers[name]))]
        pairs = itertools.combinations_with_replacement(indices, 2)
        hessian = {(i, j): self._curvature(numbers, i, j) for i, j in pairs}
        outputs["hessian"] = [hessian[i, i] for i in indices]
        outputs["hvp"] = [
            sum(hessian[min(i, j), max(i, j)] * numbers["vector"][j] for j in indices)
            for i in indices
        ]
        return outputs


@functools.cache
def _sources(reference):
    """A digest of the oracle, of a definition's file, and of the functions that it is built of."""
    files = [Path(__file__).with_name(f"{name}.py") for name in ("oracle", "terms", "textbook")]
    files.append(Path(inspect.getfile(reference)))
    return hashlib.sha256("".join(path.read_text("utf-8") for path in files).encode()).hexdigest()


def _moved(numbers, name, index, change):
    return {**numbers, name: [x + change * (i == index) for i, x in enumerate(numbers[name])]}


def _difference(a, b):
    """a − b, or 0 if that is only mpmath's own rounding."""
    return mpf(0) if abs(a - b) <= (abs(a) + abs(b)) * mp.eps * 2**12 else a - b
