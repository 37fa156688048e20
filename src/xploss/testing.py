"""Checks a loss that you have written."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xploss._backends import backend_of
from xploss._backends.host import as_numpy
from xploss._kernels.switch import use_kernels
from xploss._loss.loss import Loss
from xploss._loss.shapes import Rowwise
from xploss._loss.tools import require_plain_inputs
from xploss._plan import HESSIAN, HVP, VALUE, ArrayInfo, Domain, Layout, Request, Shape, gradient_of
from xploss.typing import Array

__all__ = ["check_loss"]

_SCALES = (1.0, 0.1, 0.01, 10.0, 100.0)
_SAMPLES, _ROW = 96, 4
_MOST_POSITIONS = 32
"""How many elements of a row are moved, each at the cost of a few evaluations."""

_STEPS = (1e-4, 1e-7)
"""Relative to the input. The long one withstands a noisy formula, the short one a sharp bend."""
_NOISE = 64 * float(np.finfo(float).eps)
_SLOPE_TOLERANCE = 1e-6
_BACKEND_TOLERANCE = 1e-8


def check_loss(loss: Loss, *inputs: Array) -> None:
    """Checks a loss's derivatives against its formula, and every way of running it against NumPy.

    Each derivative hook is compared with finite differences in float64. Then each hook runs as a
    fused kernel, and in every array library that is installed.

    Args:
        loss: The loss, with the parameters and options to check.
        inputs: The inputs to check at. By default they are drawn from the declared domains, at
            scales from 0.01 to 100 and at those of the parameters, the same on every run.

    Raises:
        AssertionError: It names the hook, the input and the two numbers that differ.

    Examples:
        >>> from xploss.testing import check_loss
        >>> check_loss(xploss.HuberLoss(delta=0.5))
    """
    require_plain_inputs("check_loss", loss)
    for term in loss._summed_losses:
        on_host = map(_host_parameters(term).get, term._spec.parameters, term._parameters)
        _check_term(term._spec.bind(on_host).replace(reduction="none"), inputs)


def _check_term(loss: Loss, inputs: Sequence[Array]) -> None:
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"), use_kernels(False):
        series = [[inputs]] if inputs else _draw_series(loss, rng)
        samples: list[_Sample] = []
        for draws in series:
            first = _Sample(loss, draws[0], rng)
            first.check_defined()
            samples += [first, *(_Sample(loss, draw, rng, first.floor) for draw in draws[1:])]
        for sample in samples:
            sample.check_derivatives()
        _check_row_mask(loss, series[0][0])
        for runner in _runners():
            with runner.context():
                for sample in samples:
                    sample.check_on(runner)


def _check_row_mask(loss: Loss, inputs: Sequence[Array]) -> None:
    """Checks that masking the last element of each row is the same as leaving it out."""
    if not (isinstance(loss, Rowwise) and loss._masks_elements) or _host_parameters(loss):
        return
    arrays = [np.asarray(x) for x in inputs]
    shape, (axis,) = arrays[0].shape, loss._row_axes(arrays[0].ndim) or ()
    if shape[axis] < 3 or any(item.classes or item.components for item in loss.inputs):
        return
    kept = np.ones(shape, bool)
    np.moveaxis(kept, axis, 0)[-1] = False
    masked = loss(*arrays, where=kept)
    short = loss(*(np.delete(x, -1, axis) if x.ndim == len(shape) else x for x in arrays))
    if not np.allclose(masked, short, rtol=_SLOPE_TOLERANCE, atol=_NOISE, equal_nan=True):
        worst = np.nan_to_num(abs(masked - short), nan=math.inf).argmax()
        raise AssertionError(
            f"{type(loss).__name__}.formula gives {masked.flat[worst]:.6g} for a row whose last "
            f"element is masked, but {short.flat[worst]:.6g} without that element. A `padding` "
            "must add nothing to its row, and a mean must divide by the row's total `weight`."
        )


def _host_parameters(loss: Loss) -> dict[str, Any]:
    """The parameters that are arrays, in NumPy."""
    arrays = {}
    for name, x in zip(loss._spec.parameters, loss._parameters, strict=True):
        if hasattr(x, "shape"):
            numbers = backend_of(x).to_numpy(x, name)
            arrays[name] = np.asarray(x) if numbers is None else numbers
    return arrays


# Where to check


def _draw_series(loss: Loss, rng: np.random.Generator) -> list[list[Sequence[np.ndarray]]]:
    """Inputs at each scale, the ordinary one first: a series for each form of the target."""
    settings = [x for x in (*loss._parameters, *loss._spec.options.values()) if _is_real(x)]
    sizes = {float(np.max(np.abs(x), initial=0)) for x in settings}
    scales = [*_SCALES, *sorted(size for size in sizes - {*_SCALES} if 0 < size < math.inf)]
    takes_labels = any(item.classes for item in loss.inputs)
    labels_only = takes_labels and loss.ignore_index is not None and loss.ignore_index >= 0
    forms = [True] if labels_only else [False, True] if takes_labels else [False]
    shape = _example_shape(loss)
    return [[_draw(loss, shape, labels, scale, rng) for scale in scales] for labels in forms]


def _is_real(x: Any) -> bool:
    return isinstance(x, float | np.ndarray)


def _example_shape(loss: Loss) -> Shape:
    """A shape with the axes that the options name, and the lengths that the parameters need."""
    named = [loss._spec.options.get(name) for name in ("axis", "class_axis")]
    axes = [axis for x in named if x is not None for axis in np.ravel(x).tolist()]
    pairs = zip(loss._spec.parameters.values(), loss._parameters, strict=True)
    arrays = [(declared, np.shape(x)) for declared, x in pairs if np.ndim(x)]
    nested = len(loss.named_axes) > 1 or any(item.per_row and item.classes for item in loss.inputs)
    ndim = max(
        [3 if nested else 2, len(axes) + 1, *(max(axis + 1, -axis) for axis in axes)]
        + [len(shape) + 2 for declared, shape in arrays if not declared.per_class]
    )
    if len({axis % ndim for axis in axes}) < len(axes):
        ndim = max(axes) - min(axes) + 1

    rows = loss._row_axes(ndim) or ()
    units = [axis for axis in range(ndim) if axis not in rows]
    sizes = dict.fromkeys(range(ndim), _ROW if len(rows) < 2 else _ROW - 1)
    sizes |= dict.fromkeys(units[:1], _SAMPLES)
    for declared, shape in arrays:
        along = rows if declared.per_class and rows else units if loss._has_rows else range(ndim)
        pairs_from_end = zip(reversed(along), reversed(shape), strict=False)
        sizes |= {axis: n for axis, n in pairs_from_end if n > 1 or declared.per_class}
    if components := max(len(item.components) for item in loss.inputs):
        sizes[rows[-1]] = components
    return tuple(sizes.values())


def _draw(
    loss: Loss, shape: Shape, labels: bool, scale: float, rng: np.random.Generator
) -> list[np.ndarray]:
    rows = loss._row_axes(len(shape)) or ()
    inputs = []
    for index, item in enumerate(x for x in loss.inputs if not x.optional):
        size = [n for axis, n in enumerate(shape) if not (item.per_row and axis in rows)]
        class_axis = rows[0] if item.as_class_target else -1
        if item.classes and labels:
            count = size.pop(class_axis)
            inputs.append(rng.integers(count, size=size))
            continue
        if item.integer:  # few values, so that some are equal
            low, high = item.domain.bounds
            first = int(max(low + (item.domain.gt is not None), min(0, high - _ROW)))
            near = [n for n in range(first, first + _ROW) if not item.domain.outside(n)]
            inputs.append(rng.choice(np.array(item.domain.among or near, int), size))
            continue
        x = _draw_from(item.domain, size, scale, rng)
        if item.as_class_target:
            x /= x.sum(axis=class_axis, keepdims=True)
        elif index == 1 and not item.predicted:
            # Real targets often lie on a bound: a count of 0, a probability of 1.
            for bound in (item.domain.ge, item.domain.le):
                if bound is not None and math.isfinite(bound):
                    x = np.where(rng.random(size) < 0.15, bound, x)
        inputs.append(x)
    return inputs


def _draw_from(domain: Domain, size: list[int], scale: float, rng: np.random.Generator) -> Any:
    low, high = domain.bounds
    if domain.among:
        return rng.choice(np.array(domain.among, float), size)
    if math.isfinite(high - low):
        return low + (high - low) * np.clip(rng.beta(0.6, 0.6, size), 1e-3, 1 - 1e-3)
    x = scale * rng.uniform(-2, 2, size)
    return low + 2 * abs(x) if low > -math.inf else high - 2 * abs(x) if high < math.inf else x


# How to run


class _Runner(NamedTuple):
    name: str
    asarray: Callable[[np.ndarray], Array] = np.asarray
    to_numpy: Callable[[Array], np.ndarray] = np.asarray
    context: Callable[[], Any] = contextlib.nullcontext


def _runners() -> Iterator[_Runner]:
    """Each way to run a loss on this machine, other than plain NumPy."""
    fused = partial(use_kernels, True)
    yield _Runner("the CPU kernel", context=fused)
    if torch := _installed("torch"):
        from_torch = partial(torch.Tensor.numpy, force=True)
        yield _Runner("torch", partial(torch.tensor, device="cpu"), from_torch)
        if torch.cuda.is_available():
            yield _Runner("torch on the GPU", partial(torch.tensor, device="cuda"), from_torch)
    if jax := _installed("jax"):
        yield _Runner("JAX", jax.numpy.asarray, context=partial(jax.enable_x64, True))
    if strict := _installed("array_api_strict"):
        yield _Runner("array-api-strict", strict.asarray, np.from_dlpack)
    if _installed("dask"):
        lazy = importlib.import_module("dask.array")
        compute = partial(lazy.Array.compute, scheduler="synchronous")
        yield _Runner("Dask", partial(lazy.from_array, name=False), compute, fused)
    if (cupy := _installed("cupy")) and cupy.is_available():
        yield _Runner("CuPy", cupy.asarray, cupy.asnumpy)
        yield _Runner("the CUDA kernel", cupy.asarray, cupy.asnumpy, fused)


def _installed(name: str) -> Any:
    return importlib.util.find_spec(name) and importlib.import_module(name)


# What to check


class _Sample:
    """One set of inputs, and each hook's result for it in plain NumPy.

    Every array here has all the prediction's axes, with length 1 where it does not vary.

    Attributes:
        floor: The size of an ordinary value of the loss. A far smaller result may be what is left
            of a cancellation, so it is not expected to be accurate relative to itself.
    """

    def __init__(
        self, loss: Loss, inputs: Sequence[Array], rng: np.random.Generator, floor: float = 0.0
    ) -> None:
        self._loss, self._name = loss, type(loss).__name__
        names = loss._spec.input_names
        pairs = zip(names, loss._all_inputs(tuple(inputs), {}), strict=True)
        given = {name: as_numpy(x, f"{self._name}: {name}") for name, x in pairs if x is not None}
        shapes = {**given, **_host_parameters(loss)}
        layout = Layout(loss, {k: ArrayInfo(x.shape, str(x.dtype)) for k, x in shapes.items()})
        self._space, self._rows = layout.space, layout.row_axes or ()

        self._inputs: dict[str, np.ndarray] = {}
        self._axes = {VALUE: layout.unit_axes, HESSIAN: layout.axes[names[0]]}
        for item in (inputs := [x for x in loss.inputs if x.name in given]):
            x = self._expand(given[item.name], layout.axes[item.name])
            axes = layout.axes[item.name]
            if item.name != layout.labels and not item.integer:
                axes = layout.unit_axes if item.per_row else layout.axes[names[0]]
                full = [n if axis in axes else 1 for axis, n in enumerate(self._space)]
                x = np.broadcast_to(x, full).astype(float)
            self._inputs[item.name] = x
            self._axes[item.name] = self._axes[gradient_of(item.name)] = axes
        self._axes[HVP] = self._axes[HESSIAN]

        self._reach = {
            item.name: _reach(self._inputs[item.name], item.domain)
            for item in inputs
            if item.name != layout.labels and not item.integer
        }
        if regions := getattr(loss, "surrogate_regions", None):
            for name, region in regions(np, *self._inputs.values()).items():
                self._reach[name] *= ~region
        self._vector = rng.uniform(-1, 1, self._space) * self._reach[names[0]]
        derivatives = [*map(gradient_of, self._reach), HESSIAN, *[HVP] * loss._has_rows]
        defined = [
            output
            for output in derivatives
            if loss._writes(output) or (output == derivatives[0] and loss._spec.hooks.gives(output))
        ]
        self._results = self._run((VALUE, *defined))
        sizes = abs(self._results[VALUE])
        sizes = sizes[(sizes > 0) & (sizes < math.inf)]
        self.floor = floor or (float(np.median(sizes)) if sizes.size else 0.0)

    def check_defined(self) -> None:
        undefined = np.isnan(self._results[VALUE])
        if undefined.any():
            index = np.unravel_index(undefined.argmax(), undefined.shape)
            raise AssertionError(
                f"{self._name}.formula gives nan at {self._inputs_at(index)}. If that is outside "
                "the loss's domain, declare the domain in its `inputs`."
            )

    def check_derivatives(self) -> None:
        first = self._loss.inputs[0].name
        for name in self._reach:
            self._check_elements(gradient_of(name), VALUE, name)
        # Without a gradient, a second derivative can only be compared between backends.
        if gradient_of(first) in self._results:
            self._check_elements(HESSIAN, gradient_of(first), first)
            if HVP in self._results:
                slope, slack = self._slope(gradient_of(first), first, self._vector, HVP, 1.0)
                self._compare_to_slope(HVP, gradient_of(first), slope, slack)

    def check_on(self, runner: _Runner) -> None:
        try:
            results = self._run(tuple(self._results), runner=runner)
        except Exception:
            results = {output: self._run_alone(output, runner) for output in self._results}
        for output, want in self._results.items():
            got = results[output]
            slack = _BACKEND_TOLERANCE * (self._largest_in_row(want) + self.floor)
            agree = (abs(got - want) <= slack) | (got == want) | (np.isnan(got) & np.isnan(want))
            self._require(agree, output, got, f" in {runner.name}", "plain NumPy gives", want)

    def _run_alone(self, output: str, runner: _Runner) -> np.ndarray:
        try:
            return self._run((output,), runner=runner)[output]
        except Exception as error:
            hook = f"{self._name}.{self._loss._hook_name(output)}"
            raise AssertionError(
                f"{hook} runs in plain NumPy, but in {runner.name} it raises {error!r}. "
                "Use only the functions of `xp` that the array API standard has."
            ) from error

    def _check_elements(self, output: str, source: str, name: str) -> None:
        """Checks that `output` is the derivative of `source` for each element of an input."""
        if output not in self._results or not self._loss._writes(output):
            return
        reach = self._reach[name]
        row = [n if axis in self._rows else 1 for axis, n in enumerate(reach.shape)]
        positions = np.arange(math.prod(row)).reshape(row)
        slopes, slacks = np.full((2, *reach.shape), math.nan)
        # Units do not affect each other, so the same element of every row moves at once.
        for position in range(0, positions.size, math.ceil(positions.size / _MOST_POSITIONS)):
            moved = positions == position
            slope, slack = self._slope(source, name, reach * moved, output, reach)
            slopes, slacks = np.where(moved, slope, slopes), np.where(moved, slack, slacks)
        self._compare_to_slope(output, source, slopes, slacks)

    def _slope(
        self, source: str, name: str, direction: np.ndarray, output: str, unit: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rate of change of `source` along a direction, over `unit`, and how sure that is.

        The one-sided slopes differ by more than their error, and around a kink they span every
        subgradient. Of the two steps, the one kept is that which `output` fits better.
        """
        here, claimed = self._results[source], self._results[output]
        noise = _NOISE * (self._largest_in_row(here) + self.floor)
        estimates = []
        for step in _STEPS:
            slopes = []
            for t in (-step, step, -2 * step, 2 * step):
                there = self._run((source,), {name: self._inputs[name] + t * direction})[source]
                slopes.append((there - here) / (t * unit))
            slope = (slopes[0] + slopes[1]) / 2
            slack = np.ptp(slopes, axis=0) + noise / (step * unit) + _SLOPE_TOLERANCE * abs(slope)
            estimates.append((slope, slack))
        (long, long_slack), (short, short_slack) = estimates
        keep_long = ~(abs(claimed - short) <= short_slack) & np.isfinite(long_slack)
        return np.where(keep_long, long, short), np.where(keep_long, long_slack, short_slack)

    def _compare_to_slope(self, output: str, source: str, slope: Any, slack: Any) -> None:
        got = self._results[output]
        agree = (abs(got - slope) <= slack) | ~np.isfinite(slack)
        witness = f"finite differences of {self._loss._hook_name(source)} give"
        self._require(agree, output, got, "", witness, slope)

    def _require(
        self, agree: np.ndarray, output: str, got: Any, place: str, witness: str, want: Any
    ) -> None:
        if agree.all():
            return
        index = np.unravel_index(agree.argmin(), agree.shape)
        element = ""
        if any(got.shape[axis] > 1 for axis in self._rows):
            element = f" for element {[int(index[axis]) for axis in self._rows]}"
        vector = f", vector={self._unit_of(self._vector, index)}" * (output == HVP)
        raise AssertionError(
            f"{self._name}.{self._loss._hook_name(output)} gives {got[index]:.9g}{place}{element} "
            f"at {self._inputs_at(index)}{vector}, but {witness} {want[index]:.9g}."
        )

    def _inputs_at(self, index: Sequence[Any]) -> str:
        return ", ".join(f"{name}={self._unit_of(x, index)}" for name, x in self._inputs.items())

    def _unit_of(self, x: np.ndarray, index: Sequence[Any]) -> str:
        at = [slice(None) if a in self._rows else i % x.shape[a] for a, i in enumerate(index)]
        unit = np.squeeze(x[tuple(at)])
        text = np.array2string(unit, separator=", ", formatter={"all": "{:.9g}".format})
        return " ".join(text.split())

    def _largest_in_row(self, x: np.ndarray) -> np.ndarray:
        return np.max(np.where(np.isfinite(x), abs(x), 0), axis=self._rows, keepdims=True)

    def _expand(self, x: np.ndarray, axes: Shape) -> np.ndarray:
        return np.expand_dims(x, [axis for axis in range(len(self._space)) if axis not in axes])

    def _run(
        self,
        request: Request,
        changes: dict[str, np.ndarray] | None = None,
        runner: _Runner = _Runner("plain NumPy"),  # noqa: B008
    ) -> dict[str, np.ndarray]:
        inputs = {
            name: runner.asarray(x.reshape([x.shape[axis] for axis in self._axes[name]]))
            for name, x in (self._inputs | (changes or {})).items()
        }
        vector = runner.asarray(self._vector) if HVP in request else None
        results = self._loss._run(request, self._loss._operands((), inputs, None, None, vector))
        return {
            output: self._expand(runner.to_numpy(x), self._axes[output])
            for output, x in zip(request, results, strict=True)
        }


def _reach(x: np.ndarray, domain: Domain) -> np.ndarray:
    """The scale on which each element is moved. It is 0 for a label or a value on a bound."""
    low, high = domain.bounds
    finite = np.isfinite(x)
    size = np.maximum(abs(x), np.median(abs(x[finite])) or 1.0)
    room = np.minimum(x - low, high - x).clip(0)
    return np.where(finite & (not domain.among), np.minimum(size, room), 0.0)
