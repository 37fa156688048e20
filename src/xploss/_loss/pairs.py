"""The base class of the losses over all pairs of embeddings."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from xploss._backends.blocks import BlockLoop, BlockSpec, Product, Rewrite, Term
from xploss._backends.library import Arrays, Library
from xploss._locking import cached_property
from xploss._loss.fields import at_least_one, option, param
from xploss._loss.loss import Loss
from xploss._loss.shapes import Multiclass, Rowwise
from xploss._plan import HVP, MASK, UPSTREAM, VECTOR, WEIGHT, Input, Request, Spec
from xploss.special import Direction
from xploss.typing import Array, Namespace, Param


class Comparison(NamedTuple):
    """A loss of each row of the scores between two inputs, whose target is the row's own index.

    Attributes:
        loss: That loss. Where the `AllPairs` loss has a parameter of the same name, that one takes
            the place of its own, and can be trained.
        anchors: The input that has an embedding for each row.
        others: The input that has one for each column.
        share: A number that multiplies the loss.
        operands: The loss's further inputs and parameters by name, or another `target`. They get no
            gradient.
    """

    loss: Multiclass
    anchors: str
    others: str
    share: float = 1.0
    operands: Mapping[str, Array] = MappingProxyType({})


class _Length(Rowwise):
    """The length of each row. Its gradient is the row's direction, or 0 for a zero row."""

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"),)

    def formula(self, xp: Namespace, pred: Array) -> Array:
        return Direction(xp, pred).length

    def derivative(self, xp: Namespace, pred: Array) -> Array:
        return Direction(xp, pred).unit

    def hessian_product(self, xp: Namespace, pred: Array, vector: Array) -> Array:
        direction = Direction(xp, pred)
        return (vector - direction.along(vector)) * direction.inverse


_LENGTH = _Length(reduction="sum")._spec
_KEY_IDS = "key_ids"
_SCORES = Product("pred", "_anchors", "_others", "_offsets")


class Pairs:
    """One call of a loss over all pairs, as its hook `comparisons` sees it.

    Attributes:
        inputs: The inputs, by name.
        scaled: The inputs that hold embeddings, scaled so that their dot products are the scores.
        dtype: The working dtype.
        count: The number of samples, which is the length of the first input.
        count_alike: Whether the call needs only the samples' total loss, and has no weights.
    """

    def __init__(
        self, spec: Spec, library: Library, arrays: Arrays, with_scores: bool = True
    ) -> None:
        self._spec, self._library, self._xp, self.inputs = spec, library, library.xp, arrays
        xp, names = library.xp, [x.name for x in spec.inputs if "features" in x.axes]
        self.count = arrays[names[0]].shape[0]
        self.dtype = library.working_dtype(*(arrays[name] for name in names))
        self.count_alike = with_scores and WEIGHT not in arrays and spec.reduction != "none"
        _check_lengths(spec, {name: getattr(x, "shape", ()) for name, x in arrays.items()})
        given = {name: arrays.get(name, x.neutral) for name, x in spec.parameters.items()}
        self._numbers = {name: self._number(x) for name, x in given.items() if x is not None}
        self._length = self._numbers.get("temperature", spec.template.temperature) ** -0.5
        self._of_classes = [x.name for x in spec.inputs if x.axes[:1] == ("classes",)]
        self._kept = None
        if (mask := arrays.get(MASK)) is not None:
            mask = xp.asarray(mask, device=library.device) if type(mask) is float else mask
            self._kept = xp.broadcast_to(xp.astype(mask, xp.bool), (self.count,))
        self._rows = {name: xp.astype(arrays[name], self.dtype, copy=False) for name in names}
        if self._of_classes and WEIGHT in arrays:
            # Here a sample is no negative of another, so one of weight 0 may hold anything.
            usable = xp.all(xp.isfinite(self._rows[names[0]]), axis=-1) | (arrays[WEIGHT] != 0)
            self._kept = usable if self._kept is None else self._kept & usable
        self.scaled = {name: self._derivative(_LENGTH.first_gradient, name) for name in names}

    def masked(self, x: Array, fill: float) -> Array:
        """`x`, which has a number for each sample or key, with `fill` for those that are masked."""
        if self._kept is None:
            return x
        return self._xp.where(self.padded(self._kept, x.shape[0], True), x, fill)

    def padded(self, x: Array, count: int, fill: float) -> Array:
        """`x`, with rows of `fill` added until it has `count` rows."""
        if count == x.shape[0]:
            return x
        shape, device = (count - x.shape[0], *x.shape[1:]), self._library.device
        return self._xp.concat([x, self._xp.full(shape, fill, dtype=x.dtype, device=device)])

    def losses(self, comparison: Comparison) -> Array:
        """The loss of each anchor in a comparison, which takes a matrix product of its own."""
        loop, term = self._loop(comparison, "none")
        return loop.run([term])[0][0]

    def _loop(
        self, comparison: Comparison, reduction: str | None, upstream: Array = None
    ) -> tuple[BlockLoop, Term]:
        xp, (loss, *sides), owner = self._xp, comparison[:3], self._spec.name
        if not isinstance(loss, Multiclass):
            raise TypeError(f"{owner}: a Comparison takes a Multiclass loss object, not {loss!r}.")
        spec = loss._spec.with_reduction(reduction)
        unknown = {*sides} - {*self.scaled} or {*comparison.operands} - {*spec.operand_names}
        if unknown:
            raise ValueError(f"{owner}: a Comparison names {min(unknown)!r}, which does not exist.")
        anchors, others = self.scaled[comparison.anchors], self.scaled[comparison.others]
        arrays = {name: self.inputs[name] for name in (WEIGHT, MASK) if name in self.inputs}
        for name, x in zip(spec.parameters, loss._effective, strict=True):
            if x is not None and name not in self._spec.parameters:
                like = {"dtype": self.dtype, "device": self._library.device}
                arrays[name] = xp.asarray(x.tolist(), **like) if isinstance(x, np.ndarray) else x
        arrays["target"] = xp.arange(self.count, device=self._library.device)
        arrays |= {**self._numbers, **comparison.operands, "_others": others}
        arrays["_anchors"] = anchors if anchors.shape[0] == self.count else anchors[: self.count, :]
        rewrites = []
        if _KEY_IDS in self.inputs:
            arrays["_own_ids"] = self.inputs[_KEY_IDS][: self.count]
            rewrites.append(Rewrite("pred", ("_own_ids",), self._excluding(others.shape[0])))
        if self._kept is not None and comparison.others not in self._of_classes:
            arrays["_offsets"] = self.masked(xp.zeros_like(others[:, 0]), -math.inf)
        loop = BlockLoop(
            self._library, [_SCORES], arrays, self._spec.options["block_size"], rewrites
        )
        names = {name: name for name in spec.operand_names}
        return loop, Term(spec, names, float(comparison.share), upstream)

    def _excluding(self, count: int) -> Callable[[Arrays], Array]:
        """Rules out those of the first `count` keys that share the id of a row's own key."""
        xp, ids = self._xp, self.inputs[_KEY_IDS][:count]
        places, exact = xp.arange(count, device=self._library.device), None
        if "float" in self._library.name_of(ids.dtype):
            # A large float stands for several ids, as do JAX's copies of 64-bit integers.
            exact = xp.all((ids == xp.floor(ids)) & (xp.abs(ids) < 2 / xp.finfo(ids.dtype).eps))
            if self._library.concrete and not exact:
                raise ValueError(
                    f"{self._spec.name}: key_ids must hold integers (in JAX, of 32 bits) or whole "
                    "floats that are exact, as float32's are below 2**24."
                )

        def exclude(block: Arrays) -> Array:
            is_own = places == block["target"][:, None]
            same = block["_own_ids"][:, None] == ids
            scores = xp.where(same & ~is_own, -math.inf, block["pred"])
            return scores if exact is None else xp.where(exact, scores, math.nan)

        return exclude

    def _derivative(self, request: Request, name: str, vector: Array = None) -> Array:
        """A derivative of the lengths of an input's embeddings, times the length that all share.

        The first derivative is the `scaled` embeddings. The Hessian's product with `vector`, a
        gradient for those, is the gradient for the input.
        """
        x = self._rows[name]
        is_masked = self._kept is not None and name not in self._of_classes
        kept = self.padded(self._kept, x.shape[0], True) if is_masked else None
        given = {"pred": x, MASK: kept, VECTOR: vector, UPSTREAM: self._length}
        return self._library.evaluate(_LENGTH, request, _LENGTH.ordered(given))[0]

    def _number(self, x: Array) -> Array:
        if type(x) in (int, float):
            return float(x)
        return self._xp.astype(self._xp.reshape(x, ()), self.dtype)


class _Unreadable:
    """Stands for a parameter in `comparisons`, where no gradient could reach it."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "AllPairs: `comparisons` cannot read a parameter. Declare it in the compared loss too, "
            "which then gets its value, or make it an option."
        )

    __bool__ = __float__ = __array__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _refuse


def _check_lengths(spec: Spec, shapes: Mapping[str, Sequence[int]]) -> None:
    first, count = spec.input_names[0], shapes[spec.input_names[0]][0]
    others = [x.name for x in spec.inputs if x.name in shapes and x.axes[:1] != ("classes",)]
    short = [x for x in others if shapes[x][0] < count]
    needs = dict.fromkeys(short, "a row for each sample before any further rows")
    needs |= {x: "to be one number" for x in spec.parameters if math.prod(shapes.get(x, ())) != 1}
    unfit = [x for x in (WEIGHT, MASK) if shapes.get(x, ()) not in ((), (1,), (count,))]
    needs |= dict.fromkeys(unfit, "one number per sample")
    for name, need in needs.items():
        raise ValueError(
            f"{spec.name}: {first} has shape {tuple(shapes[first])} but {name} has shape "
            f"{tuple(shapes[name])}. It needs {need}."
        )


class _PairsSpec(BlockSpec):
    @property
    def closed_forms(self) -> frozenset[str]:
        return self.differentiable - {WEIGHT}

    @cached_property
    def _loss(self) -> Any:
        return self.bind([_Unreadable()] * len(self.parameters))

    def unit_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def run(self, *call: Any, **keywords: Any) -> tuple[Array, ...]:
        try:
            return super().run(*call, **keywords)
        except (TypeError, ValueError) as error:
            # The message names the loss of one comparison, which the user has never seen.
            raise type(error)(re.sub(r"^\w+:", f"{self.name}:", str(error))) from None

    def total_weight(self, library: Library, arrays: Arrays) -> Array:
        pairs = Pairs(self, library, arrays, with_scores=False)
        if not pairs.count:
            return library.xp.zeros((), dtype=pairs.dtype, device=library.device)
        loop, term = pairs._loop(self._loss.comparisons(library.xp, pairs)[0], "mean")
        return loop.total_weight(term)

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        xp, pairs, values = library.xp, Pairs(self, library, arrays), []
        # The temperature acts through the embeddings' length, so it needs their gradients.
        scaled = [x for x in pairs.scaled if x in wanted or "temperature" in wanted]
        parts: dict[str, list[Array]] = {name: [] for name in (*scaled, *wanted)}
        for comparison in self._loss.comparisons(xp, pairs) if pairs.count else ():
            loop, term = pairs._loop(comparison, self.reduction, arrays.get(UPSTREAM, 1.0))
            owners = {"_anchors": comparison.anchors, "_others": comparison.others}
            owners |= term.names
            owners = {k: x for k, x in owners.items() if x in parts and k not in pairs.scaled}
            value, found = loop.run([term], [*owners], with_value)
            values += value
            for name, grad in found.items():
                parts[owners[name]].append(grad)

        def total(parts: Sequence[Array], shape: Sequence[int]) -> Array:
            if not parts:
                return xp.zeros(shape, dtype=pairs.dtype, device=library.device)
            return sum(parts[1:], parts[0])

        grads = {}
        for name in scaled:
            like = pairs.scaled[name]
            grad = total([pairs.padded(x, like.shape[0], 0.0) for x in parts[name]], like.shape)
            if "temperature" in wanted:
                temperature = pairs._numbers["temperature"]
                parts["temperature"].append(xp.sum(grad * like) / (-2 * temperature))
            if name in wanted:
                grads[name] = pairs._derivative((HVP,), name, grad)
        for name in (name for name in wanted if name not in grads):
            grads[name] = xp.reshape(total(parts[name], arrays[name].shape), arrays[name].shape)
        return total(values, self.value_shape([(pairs.count, 0)])), grads


class AllPairs(Loss):
    """A loss of the cosines between all pairs of embeddings, each divided by a temperature.

    The scores are made one block of rows at a time. A subclass writes `comparisons`. An input whose
    `axes` end in "features" holds embeddings. If they begin with "classes", it has a row for each
    class and not for each sample, so no mask applies to it.
    """

    block_size: int | None = option(default=None, convert=at_least_one, kw_only=True)
    temperature: Param = param(default=0.07, gt=0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("queries", axes=("samples", "features")),
        Input("keys", predicted=True, axes=("keys", "features")),
        Input(_KEY_IDS, integer=True, axes=("keys",), optional=True),
    )
    _spec_class: ClassVar[type[Spec]] = _PairsSpec

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        """The hook: the comparisons that add up to the loss. It may read options only."""
        raise NotImplementedError(f"{type(self).__name__} must define `comparisons`.")
