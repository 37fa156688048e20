"""Keras's one private name."""

from typing import Any

import keras

from xploss._internals import find


class _One(keras.losses.Loss):  # type: ignore[misc]
    def call(self, y_true: Any, y_pred: Any) -> Any:
        return keras.ops.ones(())


def _mask_by_a_loss(y_pred: Any) -> Any:
    """The prediction's mask, or a single `True` if it has none.

    Keras multiplies any loss by the mask, so a loss that is always 1 reveals it.
    """
    return _One("mask", reduction=None)(y_pred, y_pred) > 0


mask_of = find("keras.src.backend.common:get_keras_mask", _mask_by_a_loss)
"""Returns the mask that a model has put on its prediction."""
