"""The base class of the losses that compare two images in a sliding window.

The filters and the comparison are each an elementwise loss, so on the CPU and on CUDA they run as
kernels. They go over a few images at a time, which keeps the arrays between them in the cache.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from xploss._backends.blocks import BlockSpec
from xploss._backends.library import Arrays, Library
from xploss._locking import cached_property
from xploss._loss.fields import as_axis, option
from xploss._loss.loss import Loss
from xploss._loss.shapes import Pointwise
from xploss._plan import MASK, TOTAL_WEIGHT, UPSTREAM, VALUE, WEIGHT, Input, Spec, gradient_of
from xploss.special._windows import moment, typical_pixel
from xploss.typing import Array, Namespace

_ELEMENTS_AT_ONCE = 2**19
_SCALE = "_scale"


class Moments(Pointwise):
    """A loss of each window, from the means of s, d, s² and d² in it.

    There d = pred − target, and s = pred + target − `centre`. A variance is a difference of two
    such means, which loses fewer digits if they are about the image's own centre. The
    loss must be the same for any centre, so add it back wherever the level of s matters.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        *map(Input, ("sum", "gap", "sum_square", "gap_square")),
        Input("centre", broadcasts=True),
    )


class _Itself(Pointwise):
    """Weighs, masks and reduces the samples' losses as any other loss does."""

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"),)

    def formula(self, xp: Namespace, pred: Array) -> Array:
        return pred


class _Spread(Pointwise):
    """The gradient for s or d, from those for its mean and its square's mean."""

    inputs: ClassVar[tuple[Input, ...]] = tuple(map(Input, ("by_mean", "by_square", "x")))

    def formula(self, xp: Namespace, by_mean: Array, by_square: Array, x: Array) -> Array:
        return by_mean + 2 * x * by_square


@functools.cache
def _filter(taps: tuple[float, ...], power: int) -> Spec:
    """A `moment` as an elementwise loss of the views."""

    class Filter(Pointwise):
        inputs: ClassVar[tuple[Input, ...]] = tuple(Input(f"x{i}") for i in range(len(taps)))

        def formula(self, xp: Namespace, *views: Array) -> Array:
            return moment(xp, taps, views, power)

    return Filter(reduction="none")._spec


_SPREAD = _Spread(reduction="none")._spec


class _WindowSpec(BlockSpec):
    @property
    def closed_forms(self) -> frozenset[str]:
        return frozenset(self.input_names)

    differentiable = closed_forms

    @cached_property
    def _taps(self) -> tuple[float, ...]:
        taps = [*map(float, self.template.taps())]
        if not 0 < (total := math.fsum(taps)) < math.inf:
            raise ValueError(f"{self.name}: the taps are {taps}, but need a positive sum.")
        return tuple(x / total for x in taps)

    def unit_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def total_weight(self, library: Library, arrays: Arrays) -> Array:
        return self._reduce(library, TOTAL_WEIGHT, arrays)

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        xp, pred = library.xp, arrays["pred"]
        rows = {name: arrays[name] for name in self.input_names}
        if MASK in arrays or WEIGHT in arrays:
            counted = self._reduce(library, gradient_of("pred"), {**arrays, UPSTREAM: None}) != 0
            # Autodiff needs the loss of a sample of weight 0, if it has one.
            finite = [xp.all(xp.isfinite(x), axis=tuple(range(1, x.ndim))) for x in rows.values()]
            rows[MASK] = counted | (finite[0] & finite[1])
        if wanted:
            rows[_SCALE] = self._reduce(library, gradient_of("pred"), arrays)
        each = math.prod(pred.shape[1:])
        size = max((2**26 if library.on_gpu else _ELEMENTS_AT_ONCE) // each, 1)
        step = functools.partial(self._step, library, arrays, wanted)
        _, found = library.scan(step, {}, rows, size)
        return self._reduce(library, VALUE, arrays, found[VALUE]), found

    def _step(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], totals: Arrays, rows: Arrays
    ) -> tuple[Arrays, Arrays]:
        xp, taps, axes = library.xp, self._taps, self._axes(rows["pred"].ndim)
        dtype, rest = library.working_dtype(rows["pred"]), tuple(range(1, rows["pred"].ndim))

        def by_sample(x: Array) -> Array:
            return xp.reshape(x, (x.shape[0], *[1] * len(rest)))

        def run(spec: Spec, request: tuple[str, ...], *inputs: Array, **others: Array) -> Any:
            operands = spec.ordered(dict(zip(spec.input_names, inputs, strict=True)) | others)
            return library.evaluate(spec, request, operands)

        def filtered(x: Array, taps: tuple[float, ...], power: int = 1) -> Array:
            for axis in axes:
                count, before = x.shape[axis] - len(taps) + 1, (slice(None),) * axis
                views = [x[(*before, slice(i, i + count), ...)] for i in range(len(taps))]
                spec, power = _filter(taps, power), 1
                if library.in_place:
                    (x,) = run(spec, (VALUE,), *views)
                else:  # a compiler reads the views in place, where a kernel would need copies
                    x = library.materialised(spec.template.formula(xp, *views))
            return x

        pred, target = (xp.astype(rows[name], dtype, copy=False) for name in self.input_names)
        if MASK in rows:
            pred, target = (xp.where(by_sample(rows[MASK]), x, 0.0) for x in (pred, target))
        total, gap = pred + target, pred - target
        centre = typical_pixel(xp, total if library.detach is None else library.detach(total), axes)
        total = total - centre
        means = [filtered(x, taps, power) for power in (1, 2) for x in (total, gap)]
        local = self.template.local._spec.with_reduction("none")
        count = math.prod(means[0].shape[1:])
        settings = dict(zip(local.parameters, self.template.local._effective, strict=True))
        for name in local.parameters:
            for own in {name, f"local.{name}"}.intersection(self.parameters):
                settings[name] = arrays.get(own)
        request = VALUE, *map(gradient_of, local.input_names[: 4 * bool(wanted)])
        values, *grads = run(local, request, *means, centre, **settings)
        found = {VALUE: xp.sum(values, axis=rest) / count}
        if wanted:
            # The filter's transpose has its taps in reverse, on a padded array.
            back = [
                filtered(library.materialised(library.padded(x, axes, len(taps) - 1)), taps[::-1])
                for x in grads
            ]
            (by_total,), (by_gap,) = (
                run(_SPREAD, (VALUE,), *back[i::2], x) for i, x in enumerate((total, gap))
            )
            scale = by_sample(rows[_SCALE]) / count
            for name in wanted:
                found[name] = (by_total + by_gap if name == "pred" else by_total - by_gap) * scale
        return totals, found

    def _reduce(self, library: Library, output: str, arrays: Arrays, values: Array = None) -> Array:
        """An output of `_Itself`. Only its value depends on the samples' `values`."""
        xp, pred = library.xp, arrays["pred"]
        if values is None:
            values = xp.zeros(
                pred.shape[:1], dtype=library.working_dtype(pred), device=library.device
            )
        spec = Spec.of(_Itself, (self.reduction,))
        names = (WEIGHT, MASK) if output in (VALUE, TOTAL_WEIGHT) else (WEIGHT, MASK, UPSTREAM)
        given = {name: arrays.get(name) for name in names} | {"pred": values}
        return library.evaluate(spec, (output,), spec.ordered(given))[0]

    def _axes(self, ndim: int) -> tuple[int, ...]:
        channels = self.template.channel_axis
        return tuple(axis for axis in range(1, ndim) if channels is None or axis != channels % ndim)

    def _check(self, library: Library, arrays: Arrays) -> None:
        super()._check(library, arrays)
        shape, other = (tuple(getattr(arrays[name], "shape", ())) for name in self.input_names)
        channels, width, rank = self.template.channel_axis, len(self._taps), len(shape)
        has_channels = isinstance(channels, int) and 0 < abs(channels) < rank
        if shape != other:
            problem = f"but target has shape {other}. They must match"
        elif not (has_channels or channels is None) or len(self._axes(rank)) not in (2, 3):
            problem = (
                f"but needs an axis of samples, two or three of pixels, and "
                f"channel_axis={channels!r}. For images without channels, set channel_axis=None. "
                "For one image, use pred[None]"
            )
        elif min(shape[axis] for axis in self._axes(rank)) < width:
            problem = f"but the window is {width} wide. Check channel_axis, which is {channels}"
        elif sizes := [name for name in self.parameters if getattr(arrays[name], "shape", ())]:
            problem = f"and {sizes[0]} must be one number"
        elif unfit := [x for x in (WEIGHT, MASK) if getattr(arrays.get(x), "ndim", 0) > 1]:
            problem = f"so {unfit[0]} needs the shape {shape[:1]}"
        else:
            return
        raise ValueError(f"{self.name}: pred has shape {shape}, {problem}.")


def _channel_axis(value: Any) -> int | str | None:
    return None if value is None else as_axis(value)


class Windowed(Loss):
    """The mean of a loss of `Moments`, over a sample's channels and the windows that fit in it."""

    channel_axis: int | str | None = option(default=-1, convert=_channel_axis, kw_only=True)

    local: ClassVar[Moments]
    """The loss of one window. A parameter of this loss takes the place of its own of that name."""
    named_axes: ClassVar[tuple[str, ...]] = ("channel_axis",)
    _spec_class: ClassVar[type[Spec]] = _WindowSpec

    def taps(self) -> Sequence[float]:
        """The window's weights along each axis, in any scale. They may depend on options only."""
        raise NotImplementedError
