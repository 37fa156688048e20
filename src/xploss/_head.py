"""A linear layer and the loss of its output, as one step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, get_args

from xploss._backends import as_integers, namespace_of
from xploss._backends.blocks import BlockLoop, BlockSpec, Product, Term
from xploss._backends.library import Arrays, Library
from xploss._locking import cached_property
from xploss._loss import Input, Loss, nested, option
from xploss._loss.fields import at_least_one
from xploss._loss.sums import require_one_denominator
from xploss._plan import MASK, UPSTREAM, VALUE, WEIGHT, Shape, Spec
from xploss.losses.cross_entropy import CrossEntropyLoss
from xploss.losses.token_statistics import Entropy, Prediction
from xploss.typing import Array, Reduction

_STUDENT = Product("_logits", "hidden", "weight", "bias")
_FIGURES = 3
"""How many numbers `statistics` gives for each token, beside the value."""


class TokenStatistics(NamedTuple):
    """What `LinearHead.statistics` gives. All but `value` have the shape of the labels.

    Attributes:
        value: The value of the loss.
        log_probability: That of each label under the softmax, or 0 where it is masked.
        entropy: That of the softmax, or 0 where it is masked.
        predicted: The class with the largest logit, or −1 where it is masked.
    """

    value: Array
    log_probability: Array
    entropy: Array
    predicted: Array


class _HeadSpec(BlockSpec):
    multiplies_in_half = True

    def __init__(self, cls: type[Loss], options: Mapping[str, Any]) -> None:
        super().__init__(cls, options)
        self.name, self._parts = "LinearHead", options["loss"].terms("loss.")
        self._teacher = Product("_taught", self.input_names[2], "teacher_weight", "teacher_bias")

    def axes(self, arrays: Arrays) -> dict[str, tuple[str, ...]]:
        if self._teacher not in self._products(arrays):
            return super().axes(arrays)
        teacher = {"teacher_weight": self.inputs[-2].axes, self._teacher.left: ("...", "width")}
        return super().axes(arrays) | teacher

    def unit_axes(self, ndim: int) -> Shape:
        return tuple(range(ndim - 1))

    def value_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The shape of the value. Unreduced, an elementwise loss has an axis of classes too."""
        if self.options["loss"].reduction != "none":
            return ()
        return (*shapes[0][:-1], *shapes[1][:1] * (self._parts[0][1].template._row_axes(2) is None))

    @cached_property
    def closed_forms(self) -> frozenset[str]:
        names = {coefficient for *_, coefficient in self._parts if isinstance(coefficient, str)}
        for index, product in enumerate([_STUDENT, self._teacher]):
            specs = [spec for _, spec, _ in self._parts]
            if all({*x.input_names[index : index + 1]} <= x.closed_forms for x in specs) and not (
                index and any(x.hooks.counted(False, tuple(x.parameters)) for x in specs)
            ):
                names |= {*product[1:]}
        return frozenset(names)

    def total_weight(self, library: Library, arrays: Arrays) -> Array:
        inner = self.bind(map(arrays.get, self.parameters)).loss
        require_one_denominator(inner, arrays["hidden"].ndim)
        return self._loop(library, arrays).total_weight(self._terms(arrays, None)[0])

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        terms = self._terms(arrays, arrays.get(UPSTREAM, 1.0))
        values, grads = self._loop(library, arrays).run(terms, wanted, with_value)
        return sum(values[1:], values[0]) if with_value else None, grads

    def _products(self, arrays: Arrays) -> list[Product]:
        has_teacher = "teacher_weight" in arrays or "teacher_bias" in arrays
        return [_STUDENT, self._teacher] if has_teacher else [_STUDENT]

    def _loop(self, library: Library, arrays: Arrays) -> BlockLoop:
        return BlockLoop(library, self._products(arrays), arrays, self.options["block_size"])

    def _terms(self, arrays: Arrays, upstream: Array) -> list[Term]:
        terms, products = [], [product.name for product in self._products(arrays)]
        for path, spec, coefficient in self._parts:
            names = {name: name for name in (*spec.input_names, WEIGHT, MASK)}
            names |= {name: path + name for name in spec.parameters}
            names |= zip(spec.input_names, products, strict=False)
            terms.append(Term(spec, names, coefficient, upstream))
        return terms


class LinearHead(Loss):
    """The loss of the logits `hidden @ weight.T + bias`, which are never held whole.

    Use it for the last layer of a model with many classes, such as a language model. It takes
    `hidden` of shape `(..., features)`, `weight` of shape `(classes, features)`, and the loss's own
    inputs after its prediction. `bias` is optional. With `teacher_weight`, and optionally
    `teacher_bias`, the first of the loss's own inputs is a teacher's hidden states, and the loss
    gets the teacher's logits in their place.

    Args:
        loss: Any elementwise loss, any loss along the last axis, or a sum of them.
        block_size: The most rows of logits that exist at once. By default some hundreds.
        reduction: If given, it replaces the loss's own reduction.

    Examples:
        >>> head = xploss.LinearHead(xploss.CrossEntropyLoss(ignore_index=-100))
        >>> hidden, weight = [[1.0, 0.0], [0.0, 1.0]], [[2.0, 0.0], [2.0, 5.0]]
        >>> value, grad = head.value_and_grad(hidden, weight, [0, -100], wrt="weight")
        >>> round(float(value), 4), grad.tolist()
        (0.6931, [[-0.5, 0.0], [0.5, 0.0]])
    """

    loss: Loss = nested()
    reduction: Reduction | None = option(  # type: ignore[assignment]
        default=None, choices=(None, *get_args(Reduction)), kw_only=True
    )
    block_size: int | None = option(default=None, convert=at_least_one, kw_only=True)

    _spec_class: ClassVar[type[Spec]] = _HeadSpec

    def statistics(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> TokenStatistics:
        """The value, and each token's log-probability, entropy and predicted class, in one pass.

        The target must be labels. torch and JAX can differentiate all but the predicted class.
        Each token's figures follow the loss's `ignore_index` and `softcap`, or in a sum those of
        its first term. Its other settings and `sample_weight` affect only the value.
        """
        spec = Spec.of(_Statistics, ("none", self.loss._spec, self.block_size))
        operands = self._operands(inputs, named, sample_weight, where)
        (columns,) = self._view_as(spec, self._scalars)._run((VALUE,), operands)
        xp, value, number = namespace_of(columns), columns[..., _FIGURES:], columns[..., 2]
        if self.reduction != "none":
            value = xp.sum(value)
        elif self.loss._row_axes(2) is not None:
            value = value[..., 0]
        predicted = as_integers(xp.where(number < math.inf, number, 0.0)) - 1
        return TokenStatistics(value, columns[..., 0], columns[..., 1], predicted)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `loss` or `block_size`, or with settings of its loss changed."""
        # The stored reduction is cleared, so that the loss's own applies unless one is given.
        return super().replace(**{"reduction": None, **changes})

    def _fields_to_store(self, fields: dict[str, Any]) -> dict[str, Any]:
        loss, reduction = fields["loss"], fields["reduction"]
        if any(item.axes for item in loss.inputs):
            raise TypeError(f"LinearHead needs a loss of logits, such as MSELoss(), not {loss!r}.")
        loss = loss if reduction in (None, loss.reduction) else loss.replace(reduction=reduction)
        return {**fields, "loss": loss, "reduction": loss.reduction}

    def _declared_inputs(self) -> tuple[Input, ...]:
        def layer(name: str, *axes: str, optional: bool = True) -> Input:
            return Input(name, predicted=True, axes=axes, optional=optional)

        return (
            layer("hidden", "...", "features", optional=False),
            layer("weight", "classes", "features", optional=False),
            *self.loss.inputs[1:],
            layer("bias", "classes"),
            layer("teacher_weight", "classes", "width"),
            layer("teacher_bias", "classes"),
        )

    def _options_of_sum(self) -> dict[str, Any]:
        return {"reduction": "sum", "loss": self.loss._spec.summing()}


class _StatisticsSpec(_HeadSpec):
    """Gives all the statistics as the columns of one value, so that a bridge needs no new rule.

    The columns are the log-probability, the entropy, the predicted class plus 1, and then the
    loss's value. If that is one number, each token has an equal share of it.
    """

    def value_shape(self, shapes: Sequence[Shape]) -> Shape:
        lead, of_loss = shapes[0][:-1], super().value_shape(shapes)
        return (*lead, _FIGURES + math.prod(of_loss[len(lead) :]))

    def outputs(
        self, library: Library, arrays: Arrays, wanted: Sequence[str], with_value: bool
    ) -> tuple[Array, Arrays]:
        xp, (path, first, _), target = library.xp, self._parts[0], self.input_names[2]
        lead, classes = tuple(arrays["hidden"].shape[:-1]), arrays["weight"].shape[0]
        if getattr(arrays[target], "shape", ()) != lead:
            raise ValueError(f"LinearHead: statistics needs class labels of shape {lead}.")
        count, is_reduced = max(math.prod(lead), 1), first.reduction != "none"

        def pull(columns: int | slice) -> Array | None:
            """The gradient for some columns, or None if it is known to be 0."""
            x = arrays[UPSTREAM][..., columns] if wanted else None
            used = None if x is None else library.nonzero(xp.reshape(x, (-1,)) != 0)
            return None if used is not None and not used.shape[0] else x

        of_value = pull(slice(_FIGURES, None) if first.template._row_axes(2) is None else _FIGURES)
        of_value = xp.sum(of_value) / count if is_reduced and of_value is not None else of_value
        names = {"pred": _STUDENT.name, "target": target, MASK: MASK}
        capped = {**names, "softcap": path + "softcap"}
        surprise, entropy, prediction = self._figures
        terms = [Term(surprise, capped, -1.0, pull(0)), Term(entropy, capped, 1.0, pull(1))]
        terms.append(Term(prediction, {**names, "numbers": "_numbers"}))
        terms += self._terms(arrays, of_value)
        dtype = library.working_dtype(arrays["hidden"])
        numbers = xp.arange(1, classes + 1, dtype=dtype, device=library.device)
        loop = self._loop(library, arrays | {"_numbers": numbers})
        found, grads = loop.run(terms, wanted, with_value)
        if not with_value:
            return None, grads
        value: Array = sum(found[_FIGURES + 1 :], found[_FIGURES])
        value = xp.broadcast_to(value / count, lead) if is_reduced else value
        value = value[..., None] if value.ndim == len(lead) else value
        return xp.concat([xp.stack(found[:_FIGURES], axis=-1), value], axis=-1), grads

    @cached_property
    def _figures(self) -> list[Spec]:
        ignored = self._parts[0][1].template.ignore_index
        kinds = CrossEntropyLoss, Entropy, Prediction
        return [kind(reduction="none", ignore_index=ignored)._spec for kind in kinds]


class _Statistics(LinearHead):
    _spec_class: ClassVar[type[Spec]] = _StatisticsSpec
