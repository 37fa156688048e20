"""A linear layer and the loss of its output, as one step."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, cast, get_args

from xploss._backends.blocks.loop import Arrays, Library, Product, dtype_name
from xploss._backends.blocks.scores import Scores
from xploss._loss.fields import clean, option
from xploss._loss.loss import Loss
from xploss._loss.one_pass import COEFFICIENT
from xploss._loss.products import OfProducts, differentiated
from xploss._loss.sums import Sum, share_a_denominator, terms_of
from xploss._plan.arguments import ClassTarget
from xploss._plan.declarations import Input, Parameter
from xploss._plan.layout import MASK, WEIGHT
from xploss._plan.request import TOTAL_WEIGHT, VALUE, Request
from xploss._plan.spec import Spec
from xploss.losses.cross_entropy import CrossEntropyLoss
from xploss.special import Softmax, row_sum, times
from xploss.typing import Array, Namespace, Reduction

__all__ = ["LinearHead", "TokenStatistics"]

_LOGITS, _TEACHER_LOGITS, _STATISTICS = "_logits", "_teacher_logits", "_statistics"
OPTIONAL = ("bias", "teacher_weight", "teacher_bias")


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


class _Entropy(CrossEntropyLoss):
    """The entropy of the softmax of the capped logits. The target only masks."""

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        return row_sum(xp, self._terms(xp, Softmax(xp, self._capped(xp, pred))))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        softmax = Softmax(xp, capped := self._capped(xp, pred))
        grad = self._terms(xp, softmax) - softmax.probability * self.formula(xp, pred, target)
        return grad if self.softcap is None else grad * (1 - (capped / self.softcap) ** 2)

    def _terms(self, xp: Namespace, softmax: Softmax) -> Array:
        return times(xp, softmax.probability, -softmax.log_probability)


class LinearHead(OfProducts):
    """The loss of the logits `hidden @ weight.T + bias`, which are never held whole.

    Use it for the last layer of a model with many classes, such as a language model. It takes
    `hidden` of shape `(..., features)`, `weight` of shape `(classes, features)`, and the loss's own
    inputs after its prediction. `bias` is optional. With `teacher_weight`, and optionally
    `teacher_bias`, the first of the loss's own inputs is a teacher's hidden states, and the loss
    gets the teacher's logits in their place.

    Args:
        loss: Any elementwise loss, any loss along the last axis, or a sum of them.
        block_size: The most rows of logits that exist at once. By default some hundreds.
        reduction: One to use in place of the loss's own.

    Examples:
        >>> head = xploss.LinearHead(xploss.CrossEntropyLoss(ignore_index=-100))
        >>> hidden, weight = [[1.0, 0.0], [0.0, 1.0]], [[2.0, 0.0], [2.0, 5.0]]
        >>> value, grad = head.value_and_grad(hidden, weight, [0, -100], wrt="weight")
        >>> round(float(value), 4), grad.tolist()
        (0.6931, [[-0.5, 0.0], [0.5, 0.0]])
    """

    loss: Loss
    reduction: Reduction | None = option(  # type: ignore[assignment]
        default=None, choices=(None, *get_args(Reduction)), kw_only=True
    )

    _unpaired: ClassVar[tuple[str, ...]] = ("weight", *OPTIONAL)

    def statistics(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> TokenStatistics:
        """The value, and each token's log-probability, entropy and predicted class, in one pass.

        The target must be labels. torch and JAX can differentiate all but the predicted class.
        Of the loss's settings they follow only `ignore_index` and `softcap`, in a sum the first
        term's. `sample_weight` affects only the value.
        """
        operands = self._operands(inputs, named, sample_weight, where)
        return TokenStatistics(*self._run((_STATISTICS,), operands, None))

    def replace(self, **changes: Any) -> Self:
        """A copy with another `loss` or `block_size`, or with settings of its loss changed."""
        loss, size = changes.pop("loss", self.loss), changes.pop("block_size", self.block_size)
        return type(self)(loss.replace(**changes) if changes else loss, block_size=size)

    # Its spec has the class and options of each term, and the parameters of them all.

    def __init__(
        self, loss: Loss, *, reduction: Reduction | None = None, block_size: int | None = None
    ) -> None:
        if not isinstance(loss, Loss) or any(isinstance(x, OfProducts) for x in terms_of(loss)):
            raise TypeError(
                f"LinearHead needs a loss of logits, such as CrossEntropyLoss(), not {loss!r}."
            )
        if reduction is not None:
            loss = loss.replace(reduction=reduction)
        size = clean(self._declared["block_size"], "LinearHead: block_size", block_size)
        kinds = tuple([(type(x), tuple(x._spec.options.values())) for x in terms_of(loss)])
        spec = Spec.of(type(self), (loss.reduction, size, (isinstance(loss, Sum), kinds)))
        coefficients = loss.coefficients if isinstance(loss, Sum) else ()
        own = [x for term in terms_of(loss) for x in term._parameters]
        self._assemble(spec, (*coefficients, *own))

    @classmethod
    def _operands_for(
        cls, options: Mapping[str, Any]
    ) -> tuple[tuple[Input, ...], dict[str, Parameter]]:
        terms = _terms(options)
        parameters = {term.coefficient: COEFFICIENT for term in terms if term.coefficient}
        for term in terms:
            parameters |= {term.prefix + name: x for name, x in term.spec.parameters.items()}
        names = ("hidden", "weight", *terms[0].spec.input_names[1:], *OPTIONAL)
        return tuple(map(Input, names)), parameters

    def _assemble(self, spec: Spec, parameters: tuple[Any, ...]) -> Self:
        super()._assemble(spec, parameters)
        values, terms = dict(zip(spec.parameters, parameters, strict=True)), _terms(spec.options)
        parts = [x.spec.bind([values[x.prefix + k] for k in x.spec.parameters]) for x in terms]
        loss: Any = parts[0]
        if terms[0].coefficient:
            loss = object.__new__(Sum)._join(cast(list[Loss], parts), parameters[: len(terms)])
        object.__setattr__(self, "loss", loss)
        object.__setattr__(self, "inputs", spec.inputs)
        return self

    def _all_inputs(  # type: ignore[override]
        self, inputs: tuple[Array, ...], named: dict[str, Array]
    ) -> tuple[Array, ...]:
        names = self._spec.input_names
        given = {**dict(zip(names, inputs, strict=False)), **named}
        required = names[: -len(OPTIONAL)]
        if len(given) != len(inputs) + len(named) or not {*required} <= {*given} <= {*names}:
            raise TypeError(
                f"LinearHead takes the inputs {', '.join(required)}, and optionally "
                f"{', '.join(OPTIONAL)}, but was given {len(inputs)} by position and "
                f"{list(named) or 'none'} by name."
            )
        return tuple([given.get(name) for name in names])

    @classmethod
    def _compute(
        cls, spec: Spec, library: Library, request: Request, arrays: Arrays
    ) -> Sequence[Array]:
        terms, target = _terms(spec.options), spec.input_names[2]
        products = [_product(arrays, _LOGITS, "hidden", "weight", "bias")]
        if "teacher_weight" in arrays or "teacher_bias" in arrays:
            products += [_product(arrays, _TEACHER_LOGITS, target, *OPTIONAL[1:])]
        cast_arrays = dict(arrays)
        for _, left, right, bias in products:
            pair = cast_arrays[left], cast_arrays[right] = library.for_product(
                arrays[left], arrays[right]
            )
            if bias:
                cast_arrays[bias] = library.xp.astype(arrays[bias], pair[0].dtype, copy=False)
        scores = Scores(library, products, cast_arrays, spec.options["block_size"])

        def names_for(term: _Term) -> dict[str, str]:
            inputs = term.spec.input_names
            names = {name: name for name in (*inputs, WEIGHT, MASK)}
            names |= {name: term.prefix + name for name in term.spec.parameters}
            return names | dict(zip(inputs, [product.name for product in products], strict=False))

        if request == (TOTAL_WEIGHT,):
            parts = cast(Any, spec.bind(map(arrays.get, spec.parameters))).loss
            if not share_a_denominator(terms_of(parts), arrays["hidden"].ndim):
                raise ValueError(
                    "LinearHead: the terms of its loss have different denominators, so no one "
                    "weight gives their mean over batches."
                )
            return [scores.total_weight(terms[0].spec, names_for(terms[0]))]
        for term in terms:
            scores.add(term.spec, names_for(term), arrays.get(term.coefficient, 1.0))
        if request == (_STATISTICS,):
            if target not in arrays or arrays[target].ndim != arrays["hidden"].ndim - 1:
                raise ValueError(f"LinearHead: statistics needs class labels for its {target}.")
            names = {"pred": _LOGITS, "target": target, MASK: MASK}
            names["softcap"] = terms[0].prefix + "softcap"
            options = {"reduction": "none", "ignore_index": terms[0].spec.template.ignore_index}
            scores.add(CrossEntropyLoss(**options)._spec, names, -1.0, output=1)
            scores.add(_Entropy(**options)._spec, names, output=2)
            return scores.outputs(argmax=True)
        if request == (VALUE,):
            return scores.outputs()

        possible = [name for product in products for name in product[1:] if name]
        wanted = differentiated(spec, request, possible)
        value, grads = scores.value_and_gradients(wanted)
        like = [(arrays if "float" in dtype_name(arrays[k]) else grads)[k] for k in wanted]
        pairs = zip(wanted, like, strict=True)
        results = [library.narrowed(grads[name], x.dtype) for name, x in pairs]
        return [value] * (VALUE in request) + results


class _Term(NamedTuple):
    spec: Spec
    prefix: str
    """Starts the head's name for each of its parameters."""
    coefficient: str
    """The head's name for that, or "" if the loss is no sum."""


def _terms(options: Mapping[str, Any]) -> list[_Term]:
    is_sum, kinds = options["loss"]
    return [
        _Term(Spec.of(*kind), f"loss.terms[{index}].", f"loss.coefficients[{index}]")
        if is_sum
        else _Term(Spec.of(*kind), "loss.", "")
        for index, kind in enumerate(kinds)
    ]


def _product(arrays: Arrays, name: str, left: str, right: str, bias: str) -> Product:
    """Checks the shapes of a linear layer."""
    for needed in (left, right):
        if needed not in arrays:
            raise TypeError(f"LinearHead: {needed} is None, but must be an array.")
    shapes = {x: tuple(getattr(arrays[x], "shape", ())) for x in (left, right, bias) if x in arrays}
    if len(shapes[right]) != 2 or shapes[left][-1:] != shapes[right][1:]:
        turned = len(shapes[right]) == 2 and shapes[left][-1:] == shapes[right][:1]
        raise ValueError(
            f"LinearHead: {left} has shape {shapes[left]} but {right} has shape {shapes[right]}. "
            f"They must be (..., features) and (classes, features){f'; use {right}.T' * turned}."
        )
    if shapes.get(bias, shapes[right][:1]) != shapes[right][:1]:
        raise ValueError(
            f"LinearHead: {bias} has shape {shapes[bias]}, but needs one number per class, in "
            f"shape {shapes[right][:1]}."
        )
    return Product(name, left, right, bias if bias in arrays else "")
