"""A linear layer and the loss of its output, as one step."""

import math
from typing import Any, ClassVar, NamedTuple, Self, get_args

import numpy as np

from xploss._backends import as_integers, detached, namespace_of
from xploss._head.specs import FIGURES, HeadSpec, StatisticsSpec
from xploss._loss import Input, Loss, nested, option
from xploss._loss.fields import at_least_one
from xploss._plan import VALUE, Spec
from xploss.typing import Array, Reduction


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


class LinearHead(Loss):
    """The loss of the logits `hidden @ weight.T + bias`, which are never held whole.

    Use it for the last layer of a model with many classes, such as a language model. It takes
    `hidden` of shape `(..., features)`, `weight` of shape `(classes, features)`, and the loss's own
    inputs after its prediction. `bias` is optional.

    A teacher is the first of the loss's own inputs, or with a `teacher_loss` the input `teacher`.
    It holds the teacher's logits. With `teacher_weight`, and optionally `teacher_bias`, it holds
    hidden states instead. With `teacher_indices` it holds the log-probabilities of those classes,
    and all others are ruled out.

    Args:
        loss: Any elementwise loss, any loss along the last axis, or a sum of them.
        block_size: The most rows of logits that exist at once. By default some hundreds.
        reduction: If given, it replaces the loss's own reduction.
        teacher_loss: A loss of the logits and a teacher's, to add to `loss`. It takes the reduction
            of `loss`, and leaves out the tokens whose label that ignores.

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
    teacher_loss: Loss | None = nested(default=None, kw_only=True)

    _spec_class: ClassVar[type[Spec]] = HeadSpec

    def statistics(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        detach: bool = False,
        **named: Array,
    ) -> TokenStatistics:
        """The value, and each token's log-probability, entropy and predicted class, in one pass.

        The target must be labels. torch and JAX can differentiate all but the predicted class.
        Each token's figures follow the loss's `ignore_index` and `softcap`, or in a sum those of
        its first term. Its other settings and `sample_weight` affect only the value.

        With `detach`, only the value has a gradient, which saves a matrix product. Use that to log
        the figures.
        """
        operands = self._operands(inputs, named, sample_weight, where)
        is_one_number = detach and self.reduction != "none"
        options = {**self._spec.options, "reduction": self.reduction if is_one_number else "none"}
        spec = Spec.of(_Statistics, tuple(options.values()))
        (found,) = self._view_as(spec, self._scalars)._run((VALUE,), operands)
        xp = namespace_of(found)
        if is_one_number:
            hidden: Any = operands[0]
            lead = hidden.shape if hasattr(hidden, "shape") else np.shape(hidden)
            value, figures = found[0], xp.reshape(found[1:], (*lead[:-1], FIGURES))
        elif self.reduction != "none":
            value, figures = xp.sum(found[..., FIGURES:]), found
        else:
            has_rows = self.loss._row_axes(2) is not None
            value, figures = found[..., FIGURES] if has_rows else found[..., FIGURES:], found
        figures = detached(figures) if detach else figures
        predicted = as_integers(xp.where(figures[..., 2] < math.inf, figures[..., 2], 0.0)) - 1
        return TokenStatistics(value, figures[..., 0], figures[..., 1], predicted)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `loss` or `block_size`, or with settings of its loss changed."""
        # The stored reduction is cleared, so that the loss's own applies unless one is given.
        return super().replace(**{"reduction": None, **changes})

    def _fields_to_store(self, fields: dict[str, Any]) -> dict[str, Any]:
        reduction = fields["reduction"] or fields["loss"].reduction
        for name in ("loss", "teacher_loss"):
            if (loss := fields[name]) is None:
                continue
            if any(item.axes for item in loss.inputs):
                raise TypeError(
                    f"LinearHead needs a loss of logits, such as MSELoss(), not {loss!r}."
                )
            if reduction not in (None, loss.reduction):
                fields = {**fields, name: loss.replace(reduction=reduction)}
        if (loss := fields["teacher_loss"]) is not None and len(loss.inputs) != 2:
            raise TypeError(
                f"LinearHead: teacher_loss must take two sets of logits, but is {loss!r}."
            )
        return {**fields, "reduction": reduction}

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
            Input("teacher_indices", integer=True, optional=True),
            *[layer("teacher")] * (self.teacher_loss is not None),
        )

    def _options_of_sum(self) -> dict[str, Any]:
        of_teacher = None if self.teacher_loss is None else self.teacher_loss._spec.summing()
        return {"reduction": "sum", "loss": self.loss._spec.summing(), "teacher_loss": of_teacher}


class _Statistics(LinearHead):
    _spec_class: ClassVar[type[Spec]] = StatisticsSpec
