"""The operands of one stage as formulas need them: which units count, and which are invalid."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from xploss._graph.nans import Reach, carries_nan
from xploss._plan.arguments import ClassTarget, Components, Labels
from xploss._plan.declarations import Domain
from xploss._plan.request import CLASSES, FRAMES, MASK, VECTOR, WEIGHT
from xploss._plan.stage import Scope
from xploss.typing import Array

CLASS_COUNT = "_class_count"


class Traits(NamedTuple):
    """What a program knows of a call. It holds no sizes, so one kernel serves every size."""

    spec: Any
    labels: str | None
    """The input that was given as integer labels."""
    ignoring: str | None
    """The input whose values are compared with `ignore_index`, if any."""
    within_units: frozenset[str]
    """The operands that vary inside a unit."""
    unchecked: tuple[str, ...]
    """The parameters that are arrays, whose domains each call must check.

    Such an array may have been traced when the constructor saw it, or have changed since.
    """
    rounding: tuple[tuple[str, float], ...]
    """How far each input may overshoot its domain."""
    counted: frozenset[str] | None
    """What the hook `denominator` reads, or None if each unit counts 1."""


class _Violation(NamedTuple):
    name: str
    outside: Array
    domain: Domain | str | None
    """The rule that was broken: a `Domain`, a phrase for the error, or None for a label's range."""


def all_of(conditions: Iterable[Array | None]) -> Array | None:
    """The conjunction of the conditions that are not None, or None if there are none."""
    known = [condition for condition in conditions if condition is not None]
    return reduce(operator.and_, known) if known else None


def any_of(conditions: Iterable[Array | None]) -> Array | None:
    """The disjunction of the conditions that are not None, or None if there are none."""
    known = [condition for condition in conditions if condition is not None]
    return reduce(operator.or_, known) if known else None


class Batch:
    """Applies masks, weights and domains to whichever operands a stage has.

    Each attribute below is a boolean array, or None if it is known without looking at data. None
    means that everything is kept, or for `invalid` that no unit is.

    Attributes:
        unmasked: The units that no mask or `ignore_index` removes.
        active: Those of them whose weight is not 0.
        kept_elements: For a pooled loss, the elements that no mask removes.
        invalid: The active units that hold a NaN or a value outside its domain.
    """

    def __init__(
        self,
        traits: Traits,
        scope: Scope,
        operands: Mapping[str, Array],
        dtype: Any,
        by_rows: bool,
        checks_parameters: bool = True,
    ) -> None:
        self._traits = traits
        self._scope = scope
        self._xp = xp = scope.xp
        self._dtype = dtype
        self._by_rows = by_rows
        self._operands = dict(operands)
        self._template = traits.spec.template
        self._violations: list[_Violation] = []
        self._floats: list[str] = []
        self._outside: dict[str, Array] = {}

        mask, weight = self._operands.get(MASK), self._operands.get(WEIGHT)
        bad_mask = None
        if mask is not None and mask.dtype != xp.bool:
            bad_mask = (mask != 0) & (mask != 1)
            mask = mask != 0

        self.kept_elements = self._element_weight = None
        if by_rows and WEIGHT in traits.within_units:
            self._element_weight, weight = weight, None
        if by_rows and MASK in traits.within_units:
            self.kept_elements, mask = mask, None
        not_ignored = self._not_ignored()
        if by_rows and traits.ignoring in traits.within_units:
            self.kept_elements, not_ignored = all_of([self.kept_elements, not_ignored]), None
        self.unmasked = all_of([mask, self._pool_elements(), not_ignored])

        self.weight = weight
        for name, declared in traits.spec.parameters.items():
            if declared.multiplies and name in operands:
                factor = operands[name]
                self.weight = factor if self.weight is None else self.weight * factor
        self.active = all_of([self.unmasked, None if self.weight is None else self.weight != 0])

        if bad_mask is not None:
            self._violations.append(_Violation(MASK, bad_mask, Domain.FLAG))
        self._inspect(traits.unchecked if checks_parameters else ())
        if FRAMES in operands:
            inputs = [self._as_argument(x, operands[x.name]) for x in self._template.inputs]
            faults = self._template._faults(xp, *inputs, operands[FRAMES])
            self._violations += map(_Violation._make, faults)
        self.invalid = self._invalid_beside((), None)

    def arguments(self, keep: Array | None = None) -> tuple[Any, list[Array], Array | None]:
        """The loss bound to its parameters, the arguments of its hooks, and the operand `vector`.

        An input that the stage lacks is None. No gradient flows back through a unit outside `keep`,
        so a NaN in that unit cannot spread to other gradients.
        """
        xp, traits, detach = self._xp, self._traits, self._scope.detach
        operands = dict(self._operands)
        if keep is not None and detach is not None:
            for name in (*traits.spec.input_names, *traits.unchecked, VECTOR):
                if name in operands and name != traits.labels:
                    operands[name] = xp.where(keep, operands[name], detach(operands[name]))

        loss = traits.spec.bind([operands.get(name) for name in traits.spec.parameters])
        inputs = [
            self._as_argument(item, operands[item.name]) if item.name in operands else None
            for item in loss.inputs
        ]
        if WEIGHT in loss._extra_arguments and (given := [x for x in inputs if x is not None]):
            ones = xp.ones_like(given[0], dtype=self._dtype)
            inputs.append(ones if self._element_weight is None else self._element_weight * ones)
            if CLASSES in loss._extra_arguments and CLASSES in operands:
                inputs.append(xp.astype(operands[CLASSES], self._dtype))
        inputs += [operands[FRAMES]] if FRAMES in operands else []
        return loss, inputs, operands.get(VECTOR)

    def fault(self) -> Array | None:
        """The active units with a target, weight or parameter outside its domain.

        Some that hold a NaN may be among them. `raise_on_fault` tells those apart.
        """
        outside = any_of(map(self._units_with, self._violations))
        return None if outside is None else all_of([outside, self.active])

    def raise_on_fault(self) -> None:
        xp = self._xp
        for name, outside, domain in self._violations:
            values, bad = xp.broadcast_arrays(self._operands[name], all_of([outside, self.active]))
            if not xp.any(bad):
                continue
            value = xp.reshape(values, (-1,))[xp.reshape(bad, (-1,))][0]
            value = value if self._scope.detach is None else self._scope.detach(value)
            label = f"{float(value):.16g}" if self._is_float(value) else int(value)
            if domain is None:
                count = int(self._operands[CLASS_COUNT])
                problem = (
                    f"the label {label}, but {count} classes have whole-number labels "
                    f"in [0, {count}). To leave such labels out, use ignore_index or where"
                )
            elif isinstance(domain, str):
                problem = f"{label}, but {domain}"
            else:
                problem = f"{float(value):.8g}, but its values must be in {domain}"
            raise ValueError(f"{self._traits.spec.name}: {name} holds {problem}.")

    def _units_with(self, found: _Violation) -> Array:
        xp, (name, outside, domain) = self._xp, found
        along_row = self._by_rows and name in self._traits.within_units
        if self._scope.fused or not along_row or not isinstance(domain, Domain) or domain.among:
            return self._per_unit(name, outside)
        # Checking only a row's minimum and maximum avoids an array of comparisons. A NaN hides
        # both, so a row that has one is flagged too.
        low, high = (f(self._operands[name], axis=-1, keepdims=True) for f in (xp.min, xp.max))
        rounding = dict(self._traits.rounding).get(name, 0.0)
        return any_of([*(domain.outside(x, rounding) for x in (low, high)), xp.isnan(high)])

    def _per_unit(self, name: str, condition: Array) -> Array:
        if self._by_rows and name in self._traits.within_units:
            return self._xp.any(condition, axis=-1, keepdims=True)
        return condition

    def _pool_elements(self) -> Array | None:
        """Takes removed elements out of the inputs, and returns the units that have any left."""
        xp, kept, weight = self._xp, self.kept_elements, self._element_weight
        if kept is None and weight is None:
            return None
        if weight is None:
            weight = xp.astype(kept, self._dtype)
        elif kept is not None:
            weight = self._operands[WEIGHT] = xp.where(kept, weight, 0.0)
        counted = weight != 0
        harmless = {VECTOR: 0.0} | {
            x.name: x.domain.example if x.padding is None else x.padding
            for x in self._template.inputs
        }
        if self._traits.labels:
            harmless[self._traits.labels] = 0.0
        for name, value in harmless.items():
            if name in self._operands and name in self._traits.within_units:
                x = self._operands[name]
                # An element of weight 0 keeps its value if that is finite and not masked, since
                # autodiff needs the value for the derivative with respect to the weight.
                stays = counted
                if self._element_weight is not None and self._scope.detach is not None:
                    stays = counted | all_of([kept, xp.isfinite(x)])
                self._operands[name] = xp.where(
                    stays, x, value if self._is_float(x) else int(value)
                )
        self._element_weight = weight
        return xp.any(counted, axis=-1, keepdims=True)

    def _not_ignored(self) -> Array | None:
        x = self._operands.get(self._traits.ignoring or "")
        return None if x is None else x != self._template.ignore_index

    def _inspect(self, parameters: tuple[str, ...]) -> None:
        """Finds the NaNs, the predictions outside their domain, and the violations."""
        xp, traits = self._xp, self._traits
        inputs = self._template.inputs
        predicted = {item.name for item in inputs if item.predicted} | {inputs[0].name}
        integers = {item.name for item in inputs if item.integer and not item.axes}
        domains = {item.name: item.domain for item in inputs} | {WEIGHT: Domain.NON_NEGATIVE}
        domains |= {name: traits.spec.parameters[name].domain for name in parameters}
        for name, domain in domains.items():
            if (x := self._operands.get(name)) is None:
                continue
            if name in integers and self._is_float(x):
                rule = "it must hold integers (in JAX, of 32 bits) or whole floats that are exact"
                rule += ", as float32's are below 2**24"
                self._violations.append(_Violation(name, ~(self._is_whole(x) | xp.isnan(x)), rule))
            if FRAMES in self._template._extra_arguments and name in traits.spec.input_names:
                continue  # the padding in a `Framed` loss's inputs may hold anything
            if name != traits.labels or self._is_float(x):
                self._floats.append(name)
            if name == traits.labels:
                outside = ~self._in_range(x)
                outside = outside & ~xp.isnan(x) if self._is_float(x) else outside
                self._violations.append(_Violation(name, outside, None))
                continue
            outside = domain.outside(x, dict(traits.rounding).get(name, 0.0))
            if outside is not None and name in predicted:
                self._outside[name] = outside
            elif outside is not None:
                self._violations.append(_Violation(name, outside, domain))

    def _invalid_beside(self, carriers: Sequence[Array], output: str | None) -> Array | None:
        """Where a result is invalid, less where one of `carriers` is certain to be NaN.

        With `output`, a bad element counts only where that output depends on it.
        """
        spec, operands, labels = self._traits.spec, self._operands, self._traits.labels
        ways: dict[str, Reach | None] = {}
        if output is not None:
            given = tuple(name for name in spec.parameters if name in operands)
            reach = spec.hooks.reach(output, labels is not None, given)
            ways = {name: reach.get(name) for name in spec.input_names if name != labels}
            # Logits that are given for probabilities may happen to be valid at the label.
            ways |= {name: "row" for name in self._outside if ways[name] != "element"}

        def reached(name: str, bad: Array) -> Array | None:
            way = ways.get(name, "row")
            if way == "label":
                declared = next(x for x in self._template.inputs if x.name == labels)
                target = self._as_argument(declared, operands[declared.name])
                return target.expect(self._xp.astype(bad, self._dtype)) != 0
            return None if way is None else bad if way == "element" else self._per_unit(name, bad)

        def is_carried(name: str) -> bool:
            across_row = self._by_rows and ways.get(name, "row") == "row"
            return any(carries_nan(y, operands[name], across_row=across_row) for y in carriers)

        found = [reached(x, self._xp.isnan(operands[x])) for x in self._floats if not is_carried(x)]
        found += itertools.starmap(reached, self._outside.items())
        for x in self._violations:
            if (way := ways.get(x.name, "row")) is None:
                # The output does not depend on this input, so a NaN there must not reach it.
                # `_units_with` may take a NaN for a value outside the domain.
                found.append(self._per_unit(x.name, x.outside))
            else:
                found.append(x.outside if way == "element" else self._units_with(x))
        invalid = any_of(found)
        return None if invalid is None else all_of([invalid, self.active])

    def _in_range(self, labels: Array) -> Array:
        inside = (labels >= 0) & (labels < self._operands[CLASS_COUNT])
        return inside & (labels == self._xp.floor(labels)) if self._is_float(labels) else inside

    def _is_whole(self, x: Array) -> Array:
        """Where `x` is a whole number that is small enough for its float type to hold exactly.

        A larger float could be any of several integers. Large labels arrive as such floats in JAX
        without x64.
        """
        exact = 2 / float(self._xp.finfo(x.dtype).eps)
        return (x == self._xp.floor(x)) & (self._xp.abs(x) < exact)

    def _is_float(self, x: Array) -> bool:
        return x.dtype in (self._dtype, self._xp.float32, self._xp.float64)

    def _as_argument(self, declared: Any, x: Array) -> Any:
        if declared.components:
            places = self._xp.astype(self._operands[CLASSES], self._dtype)
            return Components(self._xp, declared.components, x, places)
        xp, wrapped = self._xp, declared.as_class_target
        if declared.integer and self._is_float(x):
            return xp.astype(xp.where(self._is_whole(x), x, -1.0), self._scope.dtype_named("int64"))
        if declared.name != self._traits.labels:
            return ClassTarget(xp, x) if wrapped else x
        classes = self._operands[CLASSES]
        x = xp.astype(xp.where(self._in_range(x), x, 0), classes.dtype, copy=False)
        if declared.ordered:
            return xp.astype(classes < x, self._dtype) - xp.astype(classes > x, self._dtype)
        labels = Labels(xp, x, lambda: classes == x, self._dtype)
        return labels if wrapped else labels.dense

    def nan_if_invalid(self, x: Array, *factors: Array, output: str | None = None) -> Array:
        """`x`, with NaN for the invalid units, or for as much of them as `output` depends on.

        `factors` are what will multiply `x`. An operand is not searched for NaNs if they are
        certain to reach `x` or a factor anyway.
        """
        if self._scope.concrete and (self.invalid is None or not self._xp.any(self.invalid)):
            return x  # so that a formula which someone steps through is not traced as well
        invalid = self._invalid_beside((x, *factors), output)
        return x if invalid is None else self._xp.where(invalid, math.nan, x)
