"""Losses for Keras, on its JAX and torch backends.

Do not give a bare loss to `compile`. Keras passes the target first, and a loss takes it second.
"""

import re
import sys
from typing import Any

import numpy as np

from xploss._extras import require
from xploss._loss import Loss
from xploss._loss.tools import columns_for, require_loss
from xploss.typing import Array

require("keras", extra="keras")

import keras  # noqa: E402
from keras import ops  # noqa: E402

from xploss._internals.keras import mask_of  # noqa: E402

__all__ = ["KerasLoss", "loss"]


@keras.saving.register_keras_serializable(package="xploss")
class KerasLoss(keras.losses.Loss):  # type: ignore[misc]
    """A loss in the form that Keras calls. `loss(loss)` makes one."""

    def __init__(self, loss: Loss, name: str | None = None, **kwargs: Any) -> None:
        require_loss("xploss.keras.loss", loss)
        if keras.backend.backend() not in ("jax", "torch"):
            raise RuntimeError("xploss needs Keras's JAX or torch backend. Set KERAS_BACKEND.")
        own = loss.reduction if loss.reduction in ("sum", "none") else "sum_over_batch_size"
        name = name or re.sub("(?<=[a-z])(?=[A-Z])|(?=Loss$)", "_", type(loss).__name__).lower()
        super().__init__(name, **{"reduction": own, **kwargs})
        self.loss = loss
        if self.reduction != own:
            reduction = self.reduction or "none"
            self.loss = loss.replace(
                reduction=reduction if reduction in ("sum", "none") else "mean"
            )

    def __call__(self, y_true: Array, y_pred: Array, sample_weight: Array | None = None) -> Array:
        """The loss reduces by itself: Keras's mean would drop its denominator, and keep a NaN."""
        loss, mask = self.loss, mask_of(y_pred)
        pred, targets = self._inputs(y_true, y_pred)
        if sample_weight is None:
            return loss(pred, *targets, where=mask)
        weight = ops.convert_to_tensor(sample_weight, self.dtype)
        if weight.ndim > 1 and weight.shape[-1] == 1:
            weight = weight[..., 0]
        value = loss(pred, *targets, sample_weight=weight, where=mask)
        if self.reduction not in ("sum_over_batch_size", "mean"):
            return value
        # Keras divides by the count, and not by the total weight.
        totals = [
            loss._summed_losses[0].sum_and_weight(pred, *targets, sample_weight=x, where=mask)[1]
            for x in (weight, None)
            if not loss._summed_losses[0]._pools_the_batch
        ]
        return value * ops.divide_no_nan(*totals) if totals else value

    def call(self, y_true: Array, y_pred: Array) -> Array:
        """The loss of each unit."""
        pred, targets = self._inputs(y_true, y_pred)
        return self.loss.replace(reduction="none")(pred, *targets)

    def get_config(self) -> dict[str, Any]:
        """Keras's settings, and the loss as its name and settings."""
        return {**super().get_config(), "loss": _described(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KerasLoss":
        """The inverse of `get_config`."""
        return cls(**{**config, "loss": _rebuilt(config["loss"])})

    def _inputs(self, y_true: Array, y_pred: Array) -> tuple[Array, tuple[Array, ...]]:
        """Labels stay integers. An axis of length 1 that only one array has is evened out."""
        pred, y = ops.convert_to_tensor(y_pred, self.dtype), ops.convert_to_tensor(y_true)
        term, declared = self.loss._summed_losses[0], self.loss.inputs[1]
        targets = columns_for(self.loss, y) if len(self.loss.inputs) > 2 else (y,)
        shape = tuple(targets[0].shape)
        if declared.per_row or declared.classes or declared.broadcasts:
            if len(shape) == pred.ndim and shape[-1] == 1 and pred.shape[-1] > 1:
                return pred, tuple(x[..., 0] for x in targets)
            if len(shape) < pred.ndim and (term._has_rows or pred.shape[-1] > 1):
                return pred, targets
        if tuple(pred.shape) == (*shape, 1):
            return pred[..., 0], targets
        return pred, tuple(x[..., 0] for x in targets) if shape == (*pred.shape, 1) else targets


def loss(loss: Loss, **kwargs: Any) -> KerasLoss:
    """Turns a loss into a `keras.losses.Loss`, which takes Keras's `name`, `reduction` and `dtype`.

    For a loss with side data, the last axis of `y_true` holds its inputs after the prediction.

    Examples:
        >>> float(xploss.keras.loss(xploss.QuantileLoss(0.75))([1.0], [[0.0]]))
        0.75
    """
    return KerasLoss(loss, **kwargs)


def _described(x: Any) -> Any:
    """In JSON's types."""
    if isinstance(x, Loss):
        state = {name: _described(value) for name, value in x.__getstate__().items()}
        return {"loss_class": keras.saving.get_registered_name(type(x)), "settings": state}
    if isinstance(x, list | tuple):
        return list(map(_described, x))
    return np.asarray(ops.convert_to_numpy(x)).tolist() if hasattr(x, "shape") else x


def _rebuilt(x: Any) -> Any:
    """Imports nothing by name, so a file cannot make it run code."""
    if isinstance(x, list | tuple):
        return tuple(map(_rebuilt, x))
    if not isinstance(x, dict):
        return x
    name = x["loss_class"]
    cls = keras.saving.get_registered_object(name) or vars(sys.modules["xploss"]).get(name)
    if not (isinstance(cls, type) and issubclass(cls, Loss)):
        raise TypeError(
            f"The loss {name} is not one of xploss's. Give its class in custom_objects."
        )
    loss = object.__new__(cls)
    loss.__setstate__({key: _rebuilt(value) for key, value in x["settings"].items()})
    return loss
