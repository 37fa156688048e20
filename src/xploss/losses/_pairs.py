"""The base class of the losses over all pairs of embeddings."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar

from xploss._backends.blocks.loop import Arrays, Library, Names, Product, dtype_name
from xploss._backends.blocks.scores import Scores
from xploss._loss.fields import param
from xploss._loss.loss import Loss
from xploss._loss.products import OfProducts, differentiated
from xploss._loss.shapes import Rowwise
from xploss._plan.declarations import Input
from xploss._plan.layout import MASK, WEIGHT
from xploss._plan.request import HVP, TOTAL_WEIGHT, VALUE, Request
from xploss._plan.spec import Spec
from xploss.special import row_sum
from xploss.typing import Array, Namespace, Param


class _Length(Rowwise):
    """The length of each row. Its gradient is the row's direction, or 0 for a zero row.

    `special.Direction` would have autodiff keep four times as many arrays of the rows' size.
    """

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"),)

    def formula(self, xp: Namespace, pred: Array) -> Array:
        return row_sum(xp, pred * self.derivative(xp, pred))

    def derivative(self, xp: Namespace, pred: Array) -> Array:
        return self._direction(xp, pred)[0]

    def hessian_product(self, xp: Namespace, pred: Array, vector: Array) -> Array:
        unit, inverse = self._direction(xp, pred)
        return (vector - row_sum(xp, unit * vector) * unit) * inverse

    def _direction(self, xp: Namespace, x: Array) -> tuple[Array, Array]:
        """x / ‖x‖ and 1 / ‖x‖."""
        peak = xp.max(xp.abs(x), axis=-1, keepdims=True)
        zero = peak == 0
        peak = 2.0 ** (xp.ceil(xp.log2(xp.where(zero, 1.0, peak))) - 1)  # which divides exactly
        reduced = x / peak  # whose squares neither overflow nor underflow
        root = xp.sqrt(xp.where(zero, 1.0, row_sum(xp, reduced * reduced)))
        stretch = xp.where(zero, 0.0, 1 / root)
        return reduced * stretch, stretch / peak


_LENGTH = _Length(reduction="sum")._spec


class Embeddings:
    """Rows that are `scaled` to one length. A zero row stays zero, and has no gradient."""

    def __init__(self, library: Library, x: Array, length: Array) -> None:
        self._library, self._x, self._length = library, x, length
        self.scaled = self._derivative(_LENGTH.first_gradient, None)

    def pull_back(self, grad: Array) -> Array:
        """The gradient for the rows, from that for `scaled`."""
        return self._derivative((HVP,), grad)

    def _derivative(self, request: Request, vector: Array | None) -> Array:
        operands = self._x, None, None, vector, None
        return self._library.evaluate(_LENGTH, request, operands)[0] * self._length


class Comparison:
    """A row loss of the scores of some embeddings, the anchors, against others."""

    def __init__(
        self,
        pairs: "Pairs",
        row_loss: type[Loss],
        anchors: str,
        others: str,
        share: float = 1.0,
        *,
        reduction: str | None = None,
        bias: Array | None = None,
        stationary: Names = (),
        **operands: Array,
    ) -> None:
        """The row loss's `target` is each anchor's own place, and `operands` has the rest."""
        xp, library, count = pairs.xp, pairs.library, pairs.count
        self._inputs, self._stationary = {"anchors": anchors, "others": others}, stationary
        arrays = {side: pairs.embeddings[name].scaled for side, name in self._inputs.items()}
        if arrays["anchors"].shape[0] != count:
            arrays["anchors"] = arrays["anchors"][:count, :]
        if bias is not None or pairs.kept is not None:
            offsets = xp.zeros_like(arrays["others"][:, 0]) + (0.0 if bias is None else bias)
            arrays["bias"] = pairs.masked(offsets, -math.inf)
        product = Product("pred", "anchors", "others", "bias" if "bias" in arrays else "")
        arrays |= {"target": xp.arange(count, device=library.device), **pairs.weights, **operands}
        self.scores = Scores(library, [product], arrays, pairs.options["block_size"])
        options = (reduction or pairs.options["reduction"], -1, None)
        self._term = (spec := Spec.of(row_loss, options)), {x: x for x in spec.operand_names}
        self.scores.add(*self._term, share)

    def value(self) -> Array:
        return self.scores.outputs(stationary=self._stationary)[0]

    def value_and_gradients(self, wanted: Names) -> tuple[Array, list[tuple[str, Array]]]:
        """Each gradient is for the first rows of a wanted input, as that is scaled."""
        if not (sides := tuple(side for side, name in self._inputs.items() if name in wanted)):
            return self.value(), []
        value, grads = self.scores.value_and_gradients(sides)
        return value, [(self._inputs[side], grad) for side, grad in grads.items()]

    def total_weight(self) -> Array:
        return self.scores.total_weight(*self._term)


class Pairs:
    """The checked operands of one call.

    Attributes:
        count: The number of samples, which is the length of the first input.
        embeddings: Each input that holds them, at the length whose dot products are the scores.
        weights: `sample_weight` and `where`, if they were given.
        kept: The mask as booleans, or None.
    """

    def __init__(self, spec: Spec, library: Library, arrays: Arrays) -> None:
        self.library, self.xp, self.options, self.arrays = library, library.xp, spec.options, arrays
        _check(spec, arrays)
        xp, names = self.xp, [x.name for x in spec.inputs if not x.integer]
        self.count = arrays[names[0]].shape[0]
        self.dtype = library.working_dtype(*(arrays[name] for name in names))
        self.weights = {name: self._per_sample(arrays[name]) for name in {WEIGHT, MASK} & {*arrays}}
        self.kept = xp.astype(self.weights[MASK], xp.bool) if MASK in arrays else None
        length = 1 / xp.sqrt(self.number("temperature"))
        self.embeddings = {
            name: Embeddings(
                library, self.masked(xp.astype(arrays[name], self.dtype, copy=False), 0.0), length
            )
            for name in names
        }

    def number(self, name: str) -> Array:
        """A parameter."""
        one = self.xp.ones((), dtype=self.dtype, device=self.library.device)
        return self.xp.astype(self.xp.reshape(one * self.arrays[name], ()), self.dtype)

    def masked(self, x: Array, fill: float) -> Array:
        """`x`, filled along its first axis where a sample is masked."""
        if self.kept is None:
            return x
        kept = self.padded(self.kept, x.shape[0], True)
        return self.xp.where(kept[:, None] if x.ndim == 2 else kept, x, fill)

    def padded(self, x: Array, count: int, fill: float) -> Array:
        """`x`, lengthened to so many rows."""
        if count == x.shape[0]:
            return x
        shape, device = (count - x.shape[0], *x.shape[1:]), self.library.device
        return self.xp.concat([x, self.xp.full(shape, fill, dtype=x.dtype, device=device)])

    def pull_back(self, name: str, parts: Sequence[Array]) -> Array:
        """The gradient for an input, from those for the first rows of its scaled form."""
        given = self.arrays[name]
        first, *others = (self.padded(part, given.shape[0], 0.0) for part in parts)
        grad = self.embeddings[name].pull_back(sum(others, first))
        dtype = given.dtype if "float" in dtype_name(given) else self.dtype
        return self.library.narrowed(grad, dtype)

    def zeros(self, request: Request, wanted: Names) -> list[Array]:
        """The outputs for no samples, as a function of the first input for autodiff."""
        per_sample = self.options["reduction"] == "none" and request != (TOTAL_WEIGHT,)
        value = self.xp.sum(
            next(iter(self.embeddings.values())).scaled, axis=-1 if per_sample else None
        )
        grads = [self.xp.zeros_like(self.arrays[name]) for name in wanted]
        return [value] * (len(request) - len(wanted)) + grads

    def _per_sample(self, x: Array) -> Array:
        x = self.xp.full((), x, device=self.library.device) if type(x) is float else x
        return self.xp.broadcast_to(x, (self.count,))


class AllPairs(OfProducts):
    """A loss of the cosines between embeddings, divided by a temperature."""

    temperature: Param = param(default=0.07, gt=0)

    @classmethod
    def _comparisons(cls, pairs: Pairs) -> list[Comparison]:
        """What adds up to the loss."""
        raise NotImplementedError

    @classmethod
    def _compute(
        cls, spec: Spec, library: Library, request: Request, arrays: Arrays
    ) -> Sequence[Array]:
        pairs = Pairs(spec, library, arrays)
        wanted = differentiated(spec, request, [*pairs.embeddings])
        if not pairs.count:
            return pairs.zeros(request, wanted)
        if request == (TOTAL_WEIGHT,):  # which then needs no product
            pairs.options = {**pairs.options, "reduction": "none"}
        try:
            comparisons = cls._comparisons(pairs)
            if request == (TOTAL_WEIGHT,):
                return [comparisons[0].total_weight()]
            values, grads = zip(*(x.value_and_gradients(wanted) for x in comparisons), strict=True)
        except ValueError as error:  # which names the row loss, where the user knows only this one
            raise ValueError(re.sub(r"^_\w+:", f"{spec.name}:", str(error))) from None
        results = [sum(values[1:], values[0])] * (VALUE in request)
        for name in wanted:
            parts = [grad for found in grads for owner, grad in found if owner == name]
            results.append(pairs.pull_back(name, parts))
        return results


def _check(spec: Spec, arrays: Arrays) -> None:
    shapes = {name: tuple(getattr(x, "shape", ())) for name, x in arrays.items()}
    first, second = spec.input_names
    for name in {first, second} - {*arrays}:
        raise TypeError(f"{spec.name}: {name} is None, but must be an array.")
    if len(shapes[first]) != 2 or not shapes[first][1]:
        raise ValueError(
            f"{spec.name}: {first} has shape {shapes[first]}, but must be (samples, features)."
        )
    (count, features), other = shapes[first], shapes[second]
    need = dict.fromkeys((second, WEIGHT, MASK), f"one number per sample, in shape ({count},)")
    fits = {name: shapes.get(name, ()) in ((), (1,), (count,)) for name in (WEIGHT, MASK)}
    fits[second] = other == (count,)
    if not spec.inputs[1].integer:
        fits[second] = other[1:] == (features,) and other[0] >= count
        need[second] = f"{features} features, and a row for each of those before any further rows"
    for name in spec.parameters:
        fits[name], need[name] = math.prod(shapes[name]) == 1, "to be one number"
    for name in (name for name in fits if not fits[name]):
        raise ValueError(
            f"{spec.name}: {first} has shape {shapes[first]} but {name} has shape {shapes[name]}. "
            f"It needs {need[name]}."
        )
    if spec.inputs[1].integer and count and "float" in dtype_name(arrays[second]):
        raise TypeError(
            f"{spec.name}: {second} holds floats, but must hold integers that fit the library's "
            "own. np.unique(labels, return_inverse=True)[1] numbers any labels."
        )
