"""Losses for Keras, on its JAX and torch backends.

Do not give a bare loss to `compile`. Keras passes the target first, and a loss takes it second.
"""

from typing import Any, NamedTuple

from xploss._extras import require
from xploss._loss import Loss, Sum
from xploss._loss.sums import has_one_denominator
from xploss._loss.tools import (
    as_json,
    columns_for,
    from_json,
    has_side_data,
    require_loss,
    snake_case,
)
from xploss.losses import CTCLoss
from xploss.typing import Array

require("keras", extra="keras")

import keras  # noqa: E402
from keras import ops  # noqa: E402

from xploss._internals.keras import mask_of  # noqa: E402

__all__ = ["KerasLoss", "KerasMetric", "loss", "metric"]


class _Batch(NamedTuple):
    """What Keras passes, as a loss takes it.

    Attributes:
        width: How many units make up one of Keras's samples. For an elementwise loss, that is the
            length of the last axis.
    """

    inputs: tuple[Array, ...]
    weight: Array | None
    mask: Array | None
    width: int = 1

    def of(self, method: Any, *, weighted: bool = True) -> Any:
        return method(
            *self.inputs, sample_weight=self.weight if weighted else None, where=self.mask
        )


def _batch(loss: Loss, y_true: Array, y_pred: Array, weight: Array | None, dtype: str) -> _Batch:
    pred, y = ops.convert_to_tensor(y_pred, dtype), ops.convert_to_tensor(y_true)
    mask, terms = mask_of(y_pred), loss._summed_losses
    if weight is not None:
        weight = ops.convert_to_tensor(weight, dtype)
        weight = weight[..., 0] if weight.ndim > 1 and weight.shape[-1] == 1 else weight
    if isinstance(terms[0], CTCLoss):
        return _Batch(_sequences(terms[0].blank, pred, y, mask), weight, None)
    inputs = _evened(loss, pred, columns_for(loss, y) if has_side_data(loss) else (y,))
    is_elementwise = all(
        term._spec.has_plan and term._row_axes(pred.ndim) is None for term in terms
    )
    width = pred.shape[-1] if is_elementwise and inputs[0].ndim == pred.ndim > 1 else 1
    return _Batch(inputs, weight, _spread(terms[0], inputs[0], mask), width)


def _spread(loss: Loss, pred: Array, mask: Array | None) -> Array | None:
    """Keras's mask covers the first axes. If it cuts across the rows, it is one of elements."""
    if mask is None or not loss._masks_elements or mask.shape != pred.shape[: mask.ndim]:
        return mask
    if not any(axis < mask.ndim for axis in loss._row_axes(pred.ndim) or ()):
        return mask
    return ops.broadcast_to(mask[(..., *[None] * (pred.ndim - mask.ndim))], pred.shape)


def _evened(loss: Loss, pred: Array, targets: tuple[Array, ...]) -> tuple[Array, ...]:
    """Labels stay integers. An axis of length 1 that only one array has is dropped."""
    term, declared, shape = loss._summed_losses[0], loss.inputs[1], tuple(targets[0].shape)
    squeezed = pred, *(x[..., 0] if x.ndim else x for x in targets)
    if declared.per_row or declared.classes or declared.broadcasts or declared.integer:
        if len(shape) == pred.ndim and shape[-1] == 1 and pred.shape[-1] > 1:
            return squeezed
        if len(shape) < pred.ndim and (term._has_rows or pred.shape[-1] > 1):
            return pred, *targets
    if tuple(pred.shape) == (*shape, 1):
        return pred[..., 0], *targets
    return squeezed if shape == (*pred.shape, 1) else (pred, *targets)


def _sequences(blank: int, scores: Array, labels: Array, mask: Array | None) -> tuple[Array, ...]:
    """CTC's inputs. Labels are padded with the blank or a negative number, frames by a mask."""
    labels = ops.cast(labels, "int32")
    lengths = ops.sum(ops.cast((labels != blank) & (labels >= 0), "int32"), axis=-1)
    frames = ops.ones_like(scores[..., 0], "int32")
    frames = frames if mask is None else frames * ops.cast(mask, "int32")
    # Keras's own takes logits, and this changes nothing in logarithms of probabilities.
    return ops.log_softmax(scores), labels, ops.sum(frames, axis=-1), lengths


def _checked(tool: str, loss: Loss) -> Loss:
    """The loss as Keras can call it."""
    require_loss(tool, loss)
    if keras.backend.backend() not in ("jax", "torch"):
        raise RuntimeError("xploss needs Keras's JAX or torch backend. Set KERAS_BACKEND.")
    if "classes" in loss.inputs[1].axes:
        raise TypeError(
            f"{tool}: {type(loss).__name__} needs a layer's weight, which Keras does not pass."
        )
    if isinstance(term := loss._summed_losses[0], CTCLoss):
        return loss.replace(batch_first=True, per_label=bool(term.per_label))
    return loss


def _adds_up_a_sample(loss: Loss) -> bool:
    """Whether a sample's loss is the sum along the last axis, as in Keras's KL, or the mean."""
    return loss.reduction in ("sum", "batchmean")


class _Stored:
    """Keeps the loss in Keras's configuration."""

    loss: Loss

    def get_config(self) -> dict[str, Any]:
        """Keras's settings, and the loss as its name and settings."""
        described = as_json(self.loss, keras.saving.get_registered_name, ops.convert_to_numpy)
        return {**super().get_config(), "loss": described}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """The inverse of `get_config`."""
        advice = "Give its class in custom_objects"
        loss = from_json(config["loss"], keras.saving.get_registered_object, advice)
        return cls(**{**config, "loss": loss})


class _Part:
    """A loss or one of its terms, with Keras's reductions."""

    def __init__(self, loss: Loss) -> None:
        self.loss, self._adds_up = loss, _adds_up_a_sample(loss)
        self._reduced = {x: loss.replace(reduction=x) for x in ("mean", "sum", "none")}

    def value(self, batch: _Batch, reduction: str | None) -> Array:
        if reduction in (None, "none"):
            return self._of_each_sample(batch)
        if reduction == "sum":
            return batch.of(self._reduced["sum"]) / (1 if self._adds_up else batch.width)
        value = batch.of(mean := self._reduced["mean"]) * (batch.width if self._adds_up else 1)
        if batch.weight is None or reduction == "mean_with_sample_weight" or mean._pools_the_batch:
            return value
        # Keras divides by the count, and not by the total weight.
        first = mean._summed_losses[0]
        totals = [batch.of(first.sum_and_weight, weighted=x)[1] for x in (True, False)]
        return value * ops.divide_no_nan(*totals)

    def sum_and_weight(self, batch: _Batch) -> tuple[Array, Array]:
        total, weight = batch.of(self._reduced["mean"].sum_and_weight)
        return total, weight / (batch.width if self._adds_up else 1)

    def _of_each_sample(self, batch: _Batch) -> Array:
        values, (pred, *_) = batch.of(self._reduced["none"]), batch.inputs
        if values.ndim < 2 or values.shape != pred.shape or pred.shape[-1] != batch.width:
            return values
        return (ops.sum if self._adds_up else ops.mean)(values, axis=-1)


def _terms_of(loss: Loss) -> tuple[tuple[Array, _Part], ...]:
    coefficients = loss.coefficients if isinstance(loss, Sum) else [1.0]
    return tuple(zip(coefficients, map(_Part, loss._summed_losses), strict=True))


@keras.saving.register_keras_serializable(package="xploss")
class KerasLoss(_Stored, keras.losses.Loss):  # type: ignore[misc]
    """A loss in the form that Keras calls. `loss(loss)` makes one."""

    def __init__(self, loss: Loss, name: str | None = None, **kwargs: Any) -> None:
        usable = _checked("xploss.keras.loss", loss)
        own = loss.reduction if loss.reduction in ("sum", "none") else "sum_over_batch_size"
        super().__init__(name or snake_case(type(loss).__name__), **{"reduction": own, **kwargs})
        self.loss, self._whole, self._terms = loss, _Part(usable), _terms_of(usable)

    def __call__(self, y_true: Array, y_pred: Array, sample_weight: Array | None = None) -> Array:
        """The loss reduces by itself: Keras's mean would drop its denominator, and keep a NaN."""
        return self._value(y_true, y_pred, sample_weight, self.reduction)

    def call(self, y_true: Array, y_pred: Array) -> Array:
        """The loss of each sample."""
        return self._value(y_true, y_pred, None, None)

    def _value(self, y_true: Array, y_pred: Array, weight: Array, reduction: str | None) -> Array:
        def of(part: _Part) -> Array:
            return part.value(_batch(part.loss, y_true, y_pred, weight, self.dtype), reduction)

        # Terms that reduce alike stay in one call, where they may share a pass over the data.
        if has_one_denominator(self._whole.loss, ops.ndim(y_pred)):
            return of(self._whole)
        values = [factor * of(part) for factor, part in self._terms]
        if len(shapes := {tuple(x.shape) for x in values}) > 1:
            raise ValueError(
                f"With reduction=None, the terms of {self.loss} have the shapes {sorted(shapes)}. "
                "Call each, and combine the results yourself."
            )
        return sum(values[1:], values[0])


@keras.saving.register_keras_serializable(package="xploss")
class KerasMetric(_Stored, keras.metrics.Metric):  # type: ignore[misc]
    """The mean of a loss over all batches. `metric(loss)` makes one."""

    def __init__(self, loss: Loss, name: str | None = None, **kwargs: Any) -> None:
        usable = _checked("xploss.keras.metric", loss)
        if usable._pools_the_batch:
            raise ValueError(
                f"{type(loss).__name__} pools the whole batch, so its batches do not give its "
                "value for all the data. Evaluate it on the model's predictions."
            )
        super().__init__(name=name or snake_case(type(loss).__name__), **kwargs)
        self.loss, self._terms, self._direction = loss, _terms_of(usable), "down"
        # Each term of a sum has its own denominator.
        shape = (len(self._terms),)
        self._totals = self.add_variable(shape, "zeros", name="totals")
        self._weights = self.add_variable(shape, "zeros", name="weights")

    def update_state(
        self, y_true: Array, y_pred: Array, sample_weight: Array | None = None
    ) -> None:
        """Adds a batch."""
        sums = [
            part.sum_and_weight(_batch(part.loss, y_true, y_pred, sample_weight, self.dtype))
            for _, part in self._terms
        ]
        totals, weights = (
            ops.stack([ops.cast(x, self.dtype) for x in xs]) for xs in zip(*sums, strict=True)
        )
        self._totals.assign_add(totals)
        self._weights.assign_add(weights)

    def result(self) -> Array:
        """The mean so far."""
        means = ops.divide_no_nan(self._totals, self._weights)
        return sum(factor * means[index] for index, (factor, _) in enumerate(self._terms))


def loss(loss: Loss, **kwargs: Any) -> KerasLoss:
    """Turns a loss into a `keras.losses.Loss`, which takes Keras's `name`, `reduction` and `dtype`.

    For a loss with side data, the last axis of `y_true` holds its inputs after the prediction.

    Examples:
        >>> float(xploss.keras.loss(xploss.QuantileLoss(0.75))([1.0], [[0.0]]))
        0.75
    """
    return KerasLoss(loss, **kwargs)


def metric(loss: Loss, **kwargs: Any) -> KerasMetric:
    """Turns a loss into a `keras.metrics.Metric`, which takes Keras's `name` and `dtype`.

    It is the exact mean over all batches, whatever their sizes, masks and weights. During `fit`
    on JAX, Keras gives no metric the mask.

    Examples:
        >>> float(xploss.keras.metric(xploss.QuantileLoss(0.75))([1.0], [[0.0]]))
        0.75
    """
    return KerasMetric(loss, **kwargs)
