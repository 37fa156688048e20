"""How a head runs: which products the loop over blocks takes, and which losses it runs on them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from xploss._backends.blocks import BlockLoop, BlockSpec, Product, Rewrite, Term
from xploss._backends.library import KEPT, Arrays, Library
from xploss._graph.ordered import scatter
from xploss._locking import cached_property
from xploss._loss import Loss
from xploss._loss.sums import require_one_denominator
from xploss._plan import MASK, UPSTREAM, WEIGHT, Shape, Spec
from xploss.losses.cross_entropy import CrossEntropyLoss
from xploss.losses.token_statistics import Entropy, Prediction
from xploss.typing import Array

FIGURES = 3
"""How many numbers `statistics` gives for each token, beside the value."""

_STUDENT = Product("_logits", "hidden", "weight", "bias")
_TAUGHT = "_taught"
"""The teacher's logits."""
_LABELLED = "_labelled"
"""The mask of the teacher's loss, which also leaves out the tokens whose label is ignored."""


class HeadSpec(BlockSpec):
    multiplies_in_half = True

    def __init__(self, cls: type[Loss], options: Mapping[str, Any]) -> None:
        super().__init__(cls, options)
        self.name, self._parts = "LinearHead", options["loss"].terms("loss.")
        self._target = self.input_names[2]
        of_teacher = options["teacher_loss"]
        self._teacher_parts = of_teacher.terms("teacher_loss.") if of_teacher else []
        left = "teacher" if of_teacher else self._target
        self._teacher = Product(_TAUGHT, left, "teacher_weight", "teacher_bias")

    def axes(self, arrays: Arrays) -> dict[str, tuple[str, ...]]:
        if self._teacher not in self._products(arrays):
            return super().axes(arrays)
        teacher = {"teacher_weight": ("classes", "width"), self._teacher.left: ("...", "width")}
        return super().axes(arrays) | teacher

    def factors(self, arrays: Arrays) -> set[str]:
        of_top = [self._teacher.left] if "teacher_indices" in arrays else []
        return super().factors(arrays).union(of_top)

    def unit_axes(self, ndim: int) -> Shape:
        return tuple(range(ndim - 1))

    def value_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The shape of the value. Unreduced, an elementwise loss has an axis of classes too."""
        if self.options["loss"].reduction != "none":
            return ()
        return (*shapes[0][:-1], *shapes[1][:1] * (self._parts[0][1].template._row_axes(2) is None))

    @cached_property
    def closed_forms(self) -> frozenset[str]:
        parts = self._parts + self._teacher_parts
        names = {coefficient for *_, coefficient in parts if isinstance(coefficient, str)}
        if all(spec.input_names[0] in spec.closed_forms for _, spec, _ in parts):
            names |= {*_STUDENT[1:]}
        if all(
            {*spec.input_names[1:2]} <= spec.closed_forms
            and not spec.hooks.counted(False, tuple(spec.parameters))
            for _, spec, _ in self._teacher_parts or self._parts
        ):
            names |= {*self._teacher[1:]}
        return frozenset(names)

    def total_weight(self, library: Library, arrays: Arrays) -> Array:
        head = self.bind(map(arrays.get, self.parameters))
        require_one_denominator(head.loss, arrays["hidden"].ndim, masked_alike=head.teacher_loss)
        return self._loop(library, arrays).total_weight(self._terms(arrays, None)[0])

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        terms = self._terms(arrays, arrays.get(UPSTREAM, 1.0))
        values, grads = self._loop(library, arrays).run(terms, wanted, with_value)
        return sum(values[1:], values[0]) if with_value else None, grads

    def _check(self, library: Library, arrays: Arrays) -> None:
        teacher, indices = arrays.get(self._teacher.left), arrays.get("teacher_indices")
        if self._teacher_parts and teacher is None:
            raise TypeError("LinearHead: it has a teacher_loss, so it needs the input `teacher`.")
        super()._check(library, arrays)
        if indices is None:
            return
        if self._teacher in self._products(arrays):
            raise TypeError("LinearHead takes teacher_weight or teacher_indices, but not both.")
        shapes = [tuple(getattr(x, "shape", ())) for x in (teacher, indices)]
        if shapes[0] != shapes[1] or not shapes[0] or "int" not in library.name_of(indices.dtype):
            raise ValueError(
                f"LinearHead: {self._teacher.left} has shape {shapes[0]} and teacher_indices "
                f"{shapes[1]}, in {getattr(indices, 'dtype', float)}. They must be (..., k) "
                "log-probabilities and their integer classes."
            )

    def _products(self, arrays: Arrays) -> list[Product]:
        has_teacher = "teacher_weight" in arrays or "teacher_bias" in arrays
        return [_STUDENT, self._teacher] if has_teacher else [_STUDENT]

    def _loop(self, library: Library, arrays: Arrays) -> BlockLoop:
        rewrites = []
        if "teacher_indices" in arrays:
            top = _TopClasses(library, self._teacher.left, arrays["weight"].shape[0])
            rewrites.append(Rewrite(_TAUGHT, top.sources, top.logits, top.pull_back))
        if self._masks_teacher(arrays):
            arrays = arrays | {_LABELLED: self._labelled(library, arrays)}
        size = self.options["block_size"]
        return BlockLoop(library, self._products(arrays), arrays, size, rewrites)

    def _masks_teacher(self, arrays: Arrays) -> bool:
        has_labels = getattr(arrays.get(self._target), "shape", None) == arrays["hidden"].shape[:-1]
        ignores = self._parts[0][1].template.ignore_index is not None
        return bool(self._teacher_parts) and has_labels and ignores

    def _labelled(self, library: Library, arrays: Arrays) -> Array:
        xp, ignored = library.xp, self._parts[0][1].template.ignore_index
        kept, mask = library.widened(arrays[self._target]) != ignored, arrays.get(MASK, 1.0)
        if type(mask) is float:
            return kept if mask else xp.zeros_like(kept)
        shape = (*mask.shape, *[1] * (kept.ndim - mask.ndim))
        return kept & xp.reshape(xp.astype(mask, xp.bool), shape)

    def _terms(self, arrays: Arrays, upstream: Array) -> list[Term]:
        is_made = self._teacher in self._products(arrays) or "teacher_indices" in arrays
        teacher = _TAUGHT if is_made else self._teacher.left

        def term(part: tuple[str, Spec, str | float], second: str, mask: str) -> Term:
            path, spec, coefficient = part
            names = {name: name for name in (*spec.input_names, WEIGHT)} | {MASK: mask}
            names |= {name: path + name for name in spec.parameters}
            names |= zip(spec.input_names, (_STUDENT.name, second), strict=False)
            return Term(spec, names, coefficient, upstream)

        target = self._target if self._teacher_parts else teacher
        mask = _LABELLED if self._masks_teacher(arrays) else MASK
        terms = [term(part, target, MASK) for part in self._parts]
        return terms + [term(part, teacher, mask) for part in self._teacher_parts]


class _TopClasses:
    """A teacher's largest log-probabilities, as logits that are −∞ for every other class."""

    def __init__(self, library: Library, values: str, held: int) -> None:
        self.sources, self._library, self._held = (values, "teacher_indices"), library, held
        self._start, self._classes = library.class_range or (0, held)

    def logits(self, block: Arrays) -> Array:
        xp, values = self._library.xp, block[self.sources[0]]
        indices = self._library.widened(block["teacher_indices"])
        values = xp.astype(values, self._library.working_dtype(values), copy=False)
        unknown = ((indices < 0) | (indices >= self._classes)) & (values != -math.inf)
        unknown = unknown & block[KEPT][:, None] if KEPT in block else unknown
        if self._library.concrete and xp.any(unknown):
            raise ValueError(
                f"LinearHead: teacher_indices holds {int(indices[unknown][0])}, but there are "
                f"{self._classes} classes. Padding needs a log-probability of −∞."
            )
        # One more column takes what belongs to no class here.
        logits = scatter(xp, values, self._columns(block), self._held + 1, -math.inf)[:, :-1]
        if self._library.concrete:
            return logits
        return xp.where(xp.any(unknown, axis=-1, keepdims=True), math.nan, logits)

    def pull_back(self, grad: Array, block: Arrays) -> Arrays:
        xp = self._library.xp
        padded = xp.concat(
            [grad, xp.zeros_like(block[self.sources[0]][:, :1], dtype=grad.dtype)], axis=-1
        )
        return {self.sources[0]: xp.take_along_axis(padded, self._columns(block), axis=-1)}

    def _columns(self, block: Arrays) -> Array:
        columns = self._library.widened(block["teacher_indices"]) - self._start
        is_here = (columns >= 0) & (columns < self._held) & (block[self.sources[0]] != -math.inf)
        return self._library.xp.where(is_here, columns, self._held)


class StatisticsSpec(HeadSpec):
    """Gives all the statistics as one value, so that a bridge needs no rule for several.

    The figures of a token are its log-probability, its entropy, and its predicted class plus 1.

    With `reduction="none"` the value has a row for each token: the figures, and then the loss. If
    the loss is one number, each token has an equal share of it. With any other reduction the value
    is a vector: the loss, and then all the figures, which have no gradient.
    """

    def value_shape(self, shapes: Sequence[Shape]) -> Shape:
        lead, of_loss = shapes[0][:-1], super().value_shape(shapes)
        if self.reduction != "none":
            return (1 + FIGURES * math.prod(lead),)
        return (*lead, FIGURES + math.prod(of_loss[len(lead) :]))

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        xp, (path, first, _) = library.xp, self._parts[0]
        lead = tuple(arrays["hidden"].shape[:-1])
        if getattr(arrays[self._target], "shape", ()) != lead:
            raise ValueError(f"LinearHead: statistics needs class labels of shape {lead}.")
        *pulls, of_value = self._upstreams(library, arrays) if wanted else [None] * 3
        names = {"pred": _STUDENT.name, "target": self._target, MASK: MASK}
        capped = {**names, "softcap": path + "softcap"}
        surprise, entropy, prediction = self._figures
        terms = [Term(surprise, capped, -1.0, pulls[0]), Term(entropy, capped, 1.0, pulls[1])]
        terms.append(Term(prediction, {**names, "numbers": "_numbers"}))
        terms += self._terms(arrays, of_value)

        _, classes = library.class_range or (0, arrays["weight"].shape[0])
        dtype = library.working_dtype(arrays["hidden"])
        numbers = xp.arange(1, classes + 1, dtype=dtype, device=library.device)
        loop = self._loop(library, arrays | {"_numbers": numbers})
        found, grads = loop.run(terms, wanted, with_value)
        if not with_value:
            return None, grads
        figures = xp.stack(found[:FIGURES], axis=-1)
        value: Array = sum(found[FIGURES + 1 :], found[FIGURES])
        if self.reduction != "none":
            return xp.concat([xp.reshape(x, (-1,)) for x in (value, figures)]), grads
        if first.reduction != "none":
            value = xp.broadcast_to(value / max(math.prod(lead), 1), lead)
        value = value[..., None] if value.ndim == len(lead) else value
        return xp.concat([figures, value], axis=-1), grads

    def _upstreams(self, library: Library, arrays: Arrays) -> list[Array | None]:
        """The gradients for the log-probability, the entropy and the loss, or None for a 0."""
        xp, first, upstream = library.xp, self._parts[0][1], arrays.get(UPSTREAM)
        if self.reduction != "none":
            return [None, None, 1.0 if upstream is None else upstream[0]]

        def pull(columns: int | slice) -> Array | None:
            x = arrays[UPSTREAM][..., columns]
            used = library.nonzero(xp.reshape(x, (-1,)) != 0)
            return None if used is not None and not used.shape[0] else x

        of_value = pull(slice(FIGURES, None) if first.template._row_axes(2) is None else FIGURES)
        if first.reduction != "none" and of_value is not None:
            of_value = xp.sum(of_value) / max(math.prod(arrays["hidden"].shape[:-1]), 1)
        return [pull(0), pull(1), of_value]

    @cached_property
    def _figures(self) -> list[Spec]:
        ignored = self._parts[0][1].template.ignore_index
        kinds = CrossEntropyLoss, Entropy, Prediction
        return [kind(reduction="none", ignore_index=ignored)._spec for kind in kinds]
