"""What an objective and a metric are for either booster."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from xploss._backends.host import as_numpy
from xploss._locking import cached_property
from xploss._loss import Loss, Multiclass, Pointwise, Pooled, Rowwise
from xploss._loss.sums import has_one_denominator
from xploss._loss.tools import columns_for, has_side_data, require_loss
from xploss.boosting._best_constant import best_constant
from xploss.boosting._curvature import Parabolas, Targets, classifies, is_all
from xploss.boosting._side_data import KeptRows
from xploss.losses import PoissonNLLLoss, TweedieLoss
from xploss.typing import Array

_POISSON_FACTOR = math.exp(0.7)
"""The margin of safety that both boosters put on their own Poisson objective."""
_WITHOUT_LINK = ("none", "custom", "binary:logitraw", "reg:squarederror", "regression", "l2")
"""The boosters' names for objectives whose predictions are their raw scores."""


@dataclass(frozen=True)
class Objective:
    """What the two boosters share."""

    loss: Loss
    distributed: bool = False
    """Whether several machines train together. XGBoost finds that out by itself."""

    def __post_init__(self) -> None:
        require_loss("Boosting", self.loss)
        for term in self.loss._summed_losses:
            if reason := _why_unboostable(term):
                raise ValueError(f"{type(term).__name__} cannot be boosted: {reason}.")
        if not has_one_denominator(self.loss, ndim=2):
            raise ValueError(f"{self._name} cannot be boosted: its terms' denominators differ.")

    def __getstate__(self) -> dict[str, Any]:
        """The loss, and the columns that `label` was given."""
        return {"loss": self.loss, "distributed": self.distributed, "side_data": self._kept.rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(loss=state["loss"], distributed=state.get("distributed", False))
        # Before 0.2.0, the state held the `KeptRows` itself.
        self._kept.rows = state["_kept"]._rows if "_kept" in state else state.get("side_data", ())

    def sklearn_objective(
        self, y: Array, raw: Array, sample_weight: Array | None = None
    ) -> tuple[Array, Array]:
        """The gradient and the curvature, for an estimator's `objective`."""
        self._check_settings()
        return self._step(y, raw, sample_weight)

    def _step(
        self, y: Array, raw: Array, sample_weight: Array | None = None
    ) -> tuple[Array, Array]:
        """As `sklearn_objective`, for a caller that has checked the booster's settings."""
        # A step needs no more digits than the booster has, and a copy takes as long as the kernel.
        operands = self._operands(y, raw, sample_weight, self._parabolas.takes_float32)
        slope, curvature = self._parabolas(*operands, self._unit)
        return slope.reshape(np.shape(raw)), curvature.reshape(np.shape(raw))

    def label(self, *columns: Array) -> Array:
        """For a loss with side data, a booster's label that stands for all of these columns.

        They are the loss's inputs after the prediction, such as `lower, upper`. This objective
        keeps them, and the label only numbers their rows, so it means nothing to any other.
        """
        inputs = self.loss.inputs[1:]
        needed = sum(not item.optional for item in inputs)
        if not self._has_side_data or not needed <= len(columns) <= len(inputs):
            names = ", ".join(item.name for item in inputs)
            raise TypeError(f"{self._name} takes {names}. Use label for several columns only.")
        count = max(index for index, x in enumerate(columns, 1) if x is not None)
        filled = [
            np.full(len(columns[0]), item.padding) if x is None else self._floats(x, "label")
            for x, item in zip(columns[:count], inputs, strict=False)
        ]
        return self._kept.add(np.column_stack(filled))

    def init_score(
        self, y: Array, sample_weight: Array | None = None, offset: Array | None = None
    ) -> Array:
        """The best constant raw score: a float, or a vector with one for each class or output.

        `offset` has the shape of the raw scores, and is added to that constant.
        """
        targets, weight = self._labels(y, sample_weight)
        weight = np.ones(len(targets[0])) if weight is None else weight
        offset = None if offset is None else self._floats(offset, "offset")
        scores = best_constant(self._summed, targets, weight, offset)
        return scores if scores.ndim else float(scores)

    def inverse_link(self, raw: Array) -> Array:
        """Probabilities or means from raw scores, or the scores if the loss has no link."""
        raw, terms = self._floats(raw, "raw"), self.loss._summed_losses
        if len(terms) > 1 and self._has_link:
            raise ValueError(
                f"{self._name}: the link of a sum is not that of its terms. Calibrate the raw "
                "scores, or use a term's inverse_link if the terms share it."
            )
        return terms[0].inverse_link(np, raw) if hasattr(terms[0], "inverse_link") else raw

    def _multiclass_factor(self, classes: int) -> float:
        """The margin of safety that the booster puts on the diagonal of the softmax's Hessian."""
        raise NotImplementedError

    def _unit(self, slope: Array, curvature: Array, mass: Array) -> Array:
        """What to divide both results by. Every worker of a distributed run must get the same."""
        raise NotImplementedError

    def _check_settings(self) -> None:
        """Refuses what the booster that is calling would ignore or get wrong."""
        raise NotImplementedError

    def _refuse(self, setting: str, advice: str) -> NoReturn:
        raise ValueError(
            f"{self._name}: the booster ignores {setting} with a custom objective. {advice}."
        )

    def _check_unconstrained(self, monotone: Any) -> None:
        """Raises if monotone constraints would bind every parameter of a distribution."""
        signs = monotone.values() if isinstance(monotone, dict) else [monotone]
        if len(names := self.loss.inputs[0].components) > 1 and any("1" in str(x) for x in signs):
            raise ValueError(
                f"{self._name}: the booster would apply monotone constraints to {names[1]} as well "
                f"as to {names[0]}. Leave them out, or fit a loss with one score for each row."
            )

    def _check_scores_are_raw(self, built_in: str) -> None:
        if (self._has_link or classifies(self.loss)) and built_in not in _WITHOUT_LINK:
            raise ValueError(
                f"{self._name}: the metric needs raw scores, but the objective {built_in!r} gives "
                "it predictions. Train with a custom objective, or use a built-in metric."
            )

    @property
    def _name(self) -> str:
        return type(self.loss).__name__

    @property
    def _has_link(self) -> bool:
        return any(hasattr(term, "inverse_link") for term in self.loss._summed_losses)

    @property
    def _has_side_data(self) -> bool:
        return has_side_data(self.loss)

    @cached_property
    def _kept(self) -> KeptRows:
        return KeptRows()

    @cached_property
    def _summed(self) -> Loss:
        columns = {"axis": -1} if is_all(self.loss, Rowwise) else {}
        return self.loss.replace(reduction="sum", **columns)

    @cached_property
    def _reduced(self) -> Loss:
        reduction = "mean" if self.loss.reduction == "none" else self.loss.reduction
        return self._summed.replace(reduction=reduction)

    @cached_property
    def _parabolas(self) -> Parabolas:
        if is_all(self.loss, Multiclass):
            return Parabolas(self._summed, self._multiclass_factor)
        margin = _POISSON_FACTOR if all(map(_is_poisson, self.loss._summed_losses)) else 1.0
        return Parabolas(self._summed, lambda columns: margin)

    def _value(self, y: Array, raw: Array, sample_weight: Array | None) -> float:
        raw, targets, weight = self._operands(y, raw, sample_weight)
        return float(self._reduced(raw, *targets, sample_weight=weight))

    def _operands(
        self, y: Array, raw: Array, weight: Array | None, narrow: bool = False
    ) -> tuple[Array, Targets, Array]:
        raw = self._floats(raw, "raw", narrow)
        if is_all(self.loss, Multiclass) and raw.ndim == 1:
            raise ValueError(
                f"{self._name} needs a score for each class, but the booster has one for each row. "
                "Set num_class, or for two classes use a binary loss such as BCEWithLogitsLoss."
            )
        if (count := len(self.loss.inputs[0].components)) > 1 and raw.shape[1:] != (count,):
            raise ValueError(
                f"{self._name} has {count} scores for each row. Set num_class={count}."
            )
        if np.size(y) == raw.size and not self._has_side_data:
            y = np.reshape(y, raw.shape)  # XGBoost flattens a target with several columns
        rows = raw.reshape(len(raw), -1) if is_all(self.loss, Rowwise) else raw
        return rows, *self._labels(y, weight, narrow)

    def _labels(
        self, y: Array, weight: Array | None, narrow: bool = False
    ) -> tuple[Targets, Array]:
        y, declared = self._floats(y, "y", narrow), self.loss.inputs[1]
        weight = None if weight is None else self._floats(weight, "sample_weight")
        if weight is not None and weight.shape != y.shape[:1]:
            raise ValueError(
                f"{self._name}: y has shape {y.shape} but sample_weight has shape {weight.shape}. "
                "Give one weight for each row."
            )
        if self._has_side_data:
            return columns_for(self.loss, self._kept.look_up(y)), weight
        if y.shape[1:] == (1,) and is_all(self.loss, Rowwise):
            y = y[:, 0]
        if not (declared.classes and is_all(self.loss, Rowwise)) or y.ndim > 1:
            return (y,), weight
        # Boosters keep class labels as floats.
        if (odd := y[~np.isfinite(y) | (y != np.round(y))]).size:
            raise ValueError(f"{self._name}: y holds {odd[0]}, but class labels must be integers.")
        if (ignored := self.loss._summed_losses[0].ignore_index) is not None:
            weight = np.where(y == ignored, 0.0, 1.0 if weight is None else weight)
        return (y.astype(np.int64),), weight

    def _floats(self, x: Array, name: str, narrow: bool = False) -> Array:
        """In float64, or if `narrow` in float32 if it is so already."""
        x = np.asarray(as_numpy(x, f"{self._name}: {name}"))
        return x if narrow and x.dtype == np.float32 else x.astype(np.float64, copy=False)


def running(package: str, *methods: str) -> Mapping[str, Any]:
    """The arguments of the innermost call in progress to one of a package's methods, if any.

    A booster hands its objective the data and none of its settings, so they are read from here.
    That may only lead to an error or a warning, and never to another number.
    """
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_qualname in methods and module.startswith(f"{package}."):
            return frame.f_locals
    return {}


def _is_poisson(loss: Loss) -> bool:
    return isinstance(loss, PoissonNLLLoss) or (isinstance(loss, TweedieLoss) and loss.power == 1)


def _why_unboostable(loss: Loss) -> str | None:
    """The reason that a booster cannot minimise this loss, if there is one."""
    first, *others = loss.inputs
    of_parameters = first.components and all(item.per_row for item in others)
    of_all_rows = isinstance(loss, Pooled) and loss.pools_samples and len(others) > 1
    ordered = any(item.ordered for item in others)
    if not (isinstance(loss, Pointwise | Multiclass) or of_parameters or of_all_rows or ordered):
        return "it is neither a pointwise nor a multiclass loss, nor one of a target's distribution"
    if not others or any(item.predicted for item in others):
        names = ", ".join(item.name for item in loss.inputs)
        return f"it takes {names}, and a booster has one prediction and its labels"
    if (domain := loss.inputs[0].domain).bounds != (-math.inf, math.inf):
        return (
            f"its prediction must be in {domain}, which a sum of trees may leave. "
            "Choose a loss of logits or logarithms"
        )
    return getattr(loss, "unboostable", None)
