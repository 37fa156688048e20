"""What the estimators add to either booster's own: the start, the link, labels and offsets."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from xploss._backends.labelled import check_rows
from xploss._loss import Loss, Rowwise
from xploss._loss.tools import columns_for, has_side_data, raw_scores_for, require_offset
from xploss.boosting._best_constant import (
    NoBestConstantError,
    best_constant,
    best_shift,
    shape_of_scores,
)
from xploss.boosting._curvature import classifies, is_all, pull_on_width
from xploss.boosting._objective import Objective
from xploss.boosting._rows import Rows, hold_out
from xploss.losses import (
    BCEWithLogitsLoss,
    BinaryFocalLoss,
    CrossEntropyLoss,
    ExpectileLoss,
    MSELoss,
    QuantileLoss,
)
from xploss.typing import Array

PATIENCE = 10
"""How many rounds may pass without a gain on the rows that an estimator holds out."""

WITHOUT_TREES = {"n_estimators": 1, "learning_rate": 1e-30}
"""The settings for a model that is its start alone. Neither booster can have no trees."""

_OWN_SETTINGS = ("loss", "validation_fraction")
_OF_THE_LOSS = "loss__"
_OF_RANKS = {"auc", "aucpr", "average_precision"}
"""The boosters' metrics that raw scores serve as well as probabilities do."""
_REWEIGHING = {"class_weight": None, "pos_weight": None, "label_smoothing": 0.0}
"""The settings whose effect `predict_proba` keeps, each with the value that has none."""
_TAKES_OFFSET = {"offset": True}


class Estimator:
    """Comes before a booster's estimator among the bases. A plain regressor does the work."""

    loss: Loss | None
    loss_: Loss
    """The loss that was fitted."""
    init_score_: Array
    """The raw score from which boosting started. The booster holds it too."""
    has_offset_: bool
    """Whether it was fitted with an offset."""

    _plain: ClassVar[Any]
    """The booster's class of the same name."""
    _objective_class: ClassVar[type[Objective]]
    _multi_output: ClassVar[bool] = False

    # Under scikit-learn's metadata routing, an offset that a search is given reaches all of these.
    __metadata_request__fit = __metadata_request__score = _TAKES_OFFSET
    __metadata_request__predict = _TAKES_OFFSET

    def __init__(
        self,
        *,
        loss: Loss | None = None,
        validation_fraction: float | Literal["auto"] | None = "auto",
        **kwargs: Any,
    ) -> None:
        self.loss, self.validation_fraction = loss, validation_fraction
        super().__init__(**kwargs)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The booster's parameters, our own, and with `deep` the loss's as `loss__<name>`."""
        settings = self.loss.__getstate__() if deep and isinstance(self.loss, Loss) else {}
        nested = {_OF_THE_LOSS + name: value for name, value in settings.items()}
        own = {name: getattr(self, name) for name in _OWN_SETTINGS}
        return {**self._as(self._plain).get_params(deep), **own, **nested}

    def set_params(self, **params: Any) -> Self:
        """A `loss__<name>` replaces the loss by a copy with that setting."""
        vars(self).update({name: params.pop(name) for name in _OWN_SETTINGS if name in params})
        nested = [name for name in params if name.startswith(_OF_THE_LOSS)]
        if changes := {name.removeprefix(_OF_THE_LOSS): params.pop(name) for name in nested}:
            if self.loss is None:
                raise ValueError(f"{nested[0]} needs a loss. Give the estimator one as loss=.")
            self.loss = self.loss.replace(**changes)
        self._plain.set_params(self, **params)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._plain.__setstate__(self, state)
        if "validation_fraction" not in state:
            self._migrate_from_0_2_0()

    def _migrate_from_0_2_0(self) -> None:
        self.validation_fraction = "auto"
        if hasattr(self, "loss_"):
            self.has_offset_ = False  # that release did not record it
        if encoder := vars(self).pop("_encoder", None):
            self._labels = encoder.classes_

    def _as(self, cls: Any) -> Any:
        """This estimator's state, in one of the booster's own classes."""
        twin = object.__new__(cls)
        vars(twin).update(vars(self))
        return twin

    def _prepare(
        self, sets: Sequence[Rows], settings: Mapping[str, Any], start: Callable[..., Array] | None
    ) -> tuple[Any, list[Rows]]:
        """Fits the start. Gives the objective, and the sets as it takes them.

        `start` gives the user's own start, in the shape that it is asked for. If the sets have none
        for validation, the result may have one.
        """
        if self.objective not in (None, self._plain().objective):  # type: ignore[attr-defined]
            raise ValueError(f"{type(self).__name__} minimises its loss, and takes no objective.")
        if sets[0].y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        for rows in sets:
            check_rows(
                type(self).__name__,
                {"y": rows.y, "sample_weight": rows.weight, "offset": rows.offset},
            )
        self.loss_ = self._choose_loss(sets[0].y)
        objective = self._objective_for(settings)
        sets = [rows._replace(y=self._label(objective, rows.y)) for rows in sets]
        targets, weight = objective._labels(sets[0].y, sets[0].weight)
        if not len(targets[0]):
            raise ValueError(f"{type(self).__name__} needs at least one sample.")
        weight = np.ones(len(targets[0])) if weight is None else weight
        self.init_score_ = np.zeros(shape_of_scores(self.loss_, targets[0], np.ones(len(weight))))
        if settings.get("num_class") not in (None, self.init_score_.size):
            raise ValueError(f"num_class follows from the loss and y: {self.init_score_.size}.")
        sets = [rows._replace(offset=self._offset(rows.offset, len(rows.y))) for rows in sets]
        self.has_offset_ = sets[0].offset is not None
        if start is None:
            with contextlib.suppress(NoBestConstantError):
                self.init_score_ += best_constant(
                    objective._summed, targets, weight, sets[0].offset
                )
        else:
            self.init_score_ += start(self.init_score_.shape)
        fraction = self.validation_fraction
        if sets[1:] or not fraction or (fraction == "auto" and not self._is_distribution):
            return objective, sets
        return objective, hold_out(sets[0], fraction, settings["random_state"])

    @property
    def _is_distribution(self) -> bool:
        return len(self.loss_.inputs[0].components) > 1

    @property
    def _linked(self) -> Loss:
        """The loss whose link gives the predictions."""
        return self.loss_

    def _objective_for(self, settings: Mapping[str, Any]) -> Any:
        """The objective of `loss_`, once the booster's settings have been checked against it."""
        raise NotImplementedError

    def _calibration(self, objective: Objective, held: Rows, raw: Array) -> Array | None:
        """What to add to the raw scores, so that a distribution is as wide as its errors are.

        The trees fit the width to the errors on their own rows, and have often not got that far.
        The result is None if the held-out rows do not show the trees to be better than the start.
        """
        if not self._is_distribution:
            return np.zeros_like(self.init_score_)
        targets, weight = objective._labels(held.y, held.weight)
        weight = np.ones(len(held.y)) if weight is None else weight
        raw = raw if held.offset is None else raw + held.offset
        starts, loss = self._starts(held), objective._summed
        # The start is given the same benefit of these rows.
        before, shift = (
            best_shift(loss, targets, weight / pull_on_width(loss, x), x, index=1)
            for x in (starts, raw)
        )
        each = loss.replace(reduction="none")
        gains = each(starts + before, *targets) - each(raw + shift, *targets)
        gains, weight = gains[weight > 0], weight[weight > 0] / weight.sum()
        error = np.linalg.norm(weight * (gains - weight @ gains))
        return shift if weight @ gains > error else None

    @property
    def _is_built_in(self) -> bool:
        """Whether the loss is the default objective of both boosters, which they run faster."""
        return self.loss_ == MSELoss() and self.init_score_.size == 1

    def _choose_loss(self, y: Array) -> Loss:
        return MSELoss() if self.loss is None else self.loss

    def _label(self, objective: Objective, y: Array) -> Array:
        if objective._has_side_data:
            return objective.label(
                *columns_for(self.loss_, y if hasattr(y, "shape") else np.array(y))
            )
        y = np.asarray(y)
        if np.iscomplexobj(y):
            raise ValueError("Complex data not supported.")
        return self._column_or_table(y).astype(np.float64)

    def _column_or_table(self, y: Array) -> Array:
        if self._multi_output and y.ndim == 2:
            return y[:, 0] if y.shape[1] == 1 else y
        return column_or_1d(y, warn=True)

    def _offset(self, offset: Array | None, count: int) -> Array | None:
        """With the shape of the raw scores. A distribution's goes to its first parameter."""
        if offset is None:
            return None
        offset, shape = np.asarray(offset, np.float64), (count, *self.init_score_.shape)
        offset = offset if offset.ndim else np.full(count, offset)
        if offset.shape not in (shape, (count,), (count, 1)):
            raise ValueError(
                f"The offset has shape {offset.shape}, but needs a number for each row, or the raw "
                f"scores' shape {shape}."
            )
        for row, *_ in np.argwhere(~np.isfinite(offset)):
            raise ValueError(
                f"The offset is {offset[row]} in row {row}, but must be finite. Leave out the rows "
                "whose exposure is 0."
            )
        if offset.size == np.prod(shape):
            return offset.reshape(shape)
        moves = np.arange(shape[1]) == 0 if self.loss_.inputs[0].components else np.ones(shape[1])
        return offset.reshape(-1, 1) * moves

    def _starts(self, rows: Rows) -> Array:
        """The raw scores before the first round."""
        start = np.full((len(rows.y), *self.init_score_.shape), self.init_score_)
        start = start if rows.offset is None else start + rows.offset
        return start.ravel() if self.init_score_.size == 1 else start

    def _check_metrics(self, objective: Objective, metrics: Sequence[Any]) -> None:
        """The booster's own metrics would take the raw scores for predictions."""
        if any(isinstance(x, Loss) for x in metrics):
            raise TypeError("A bare loss is no metric. Give an objective's sklearn_metric.")
        others = [x for x in metrics if isinstance(x, str) and x not in _OF_RANKS]
        plain = not (objective._has_link or objective._has_side_data or classifies(self.loss_))
        if others and not (plain and self.init_score_.size == 1):
            raise ValueError(
                f"{objective._name}: the metric {others[0]!r} would be given raw scores. Leave it "
                "out, since the loss itself is the metric, or give a function."
            )

    def _for_metric(
        self, objective: Objective, metric: Any, y: Array, raw: Array
    ) -> tuple[Array, Array]:
        """What a user's own metric gets: the targets and the predictions, as from the parent.

        An objective's `sklearn_metric` gets the raw scores of its own loss.
        """
        y = objective._kept.look_up(y) if objective._has_side_data else y
        owner = getattr(metric, "__self__", getattr(metric, "objective", None))
        if isinstance(owner, Objective) and (owner.loss == self.loss_ or classifies(self.loss_)):
            return y, raw
        pred = self._response(self._scores(raw, None))
        if isinstance(owner, Objective):
            return y, raw_scores_for(owner.loss, pred, "the model predicts")
        return y, pred

    def _adopt(self, fitted: Any, settings: Iterable[str]) -> Self:
        """Takes over what the booster's estimator has learnt, and none of its settings."""
        skipped = {*settings, "kwargs", "_other_params", "_objective", "_classes", "_n_classes"}
        vars(self).update({k: x for k, x in vars(fitted).items() if k not in skipped})
        return self

    def _scores(self, raw: Array, offset: Array | None) -> Array:
        raw = raw.reshape(len(raw), *self.init_score_.shape).astype(np.float64)
        return raw if offset is None else raw + self._offset(offset, len(raw))

    def _raw(self, X: Array, offset: Array | None = None, **kwargs: Any) -> Array:
        """The raw scores, with the start and any offset."""
        raise NotImplementedError

    def _from_raw(self, raw: Array) -> Array:
        """What `predict` returns for these raw scores."""
        raise NotImplementedError

    def _response(self, raw: Array) -> Array:
        """The same, but for a classifier its probabilities or scores."""
        return self._from_raw(raw)


class Regressor(Estimator):
    """Predicts in the target's units."""

    def score(
        self, X: Array, y: Array, sample_weight: Array | None = None, offset: Array | None = None
    ) -> float:
        """R², or the negated loss if the prediction is not one number for each target."""
        check_is_fitted(self)
        require_offset(self, offset)
        objective, raw = self._objective_class(self.loss_), self._raw(X, offset)
        label = self._label(objective, y)
        if objective._has_side_data or label.shape[1:] != self.init_score_.shape:
            return -objective._value(label, raw, sample_weight)
        return float(r2_score(y, self._from_raw(raw), sample_weight=sample_weight))

    def _from_raw(self, raw: Array) -> Array:
        loss = self.loss_._summed_losses[0]
        if isinstance(loss, QuantileLoss | ExpectileLoss) and np.ndim(loss._parameters[0]):
            # Sorting never worsens the columns' total loss.
            return np.sort(raw, axis=1)[:, np.argsort(np.argsort(loss._parameters[0]))]
        return self._objective_class(self.loss_).inverse_link(raw)


def _gives_probabilities(estimator: Estimator) -> bool:
    loss = getattr(estimator, "loss_", estimator.loss)
    terms = loss._summed_losses if isinstance(loss, Loss) else [CrossEntropyLoss()]
    return len(terms) == 1 and hasattr(terms[0], "inverse_link")


class Classifier(Estimator):
    """Predicts labels of any kind, and their probabilities."""

    _labels: Array
    """The labels in the order of the raw scores, which for an ordinal loss may not be sorted."""

    __metadata_request__predict_proba = __metadata_request__decision_function = _TAKES_OFFSET

    @property
    def classes_(self) -> Array:
        """The sorted labels, which is the order of the columns of `predict_proba`."""
        check_is_fitted(self)
        return np.sort(self._labels)

    @property
    def n_classes_(self) -> int:
        """How many labels there are."""
        return len(self.classes_)

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(
        self, X: Array, *, raw_score: bool = False, offset: Array | None = None, **kwargs: Any
    ) -> Array:
        """The probability of each class. It takes what `predict` does."""
        if raw_score or any(map(kwargs.get, ("output_margin", "pred_leaf", "pred_contrib"))):
            return self.predict(X, raw_score=raw_score, offset=offset, **kwargs)  # type: ignore[attr-defined]
        return self._sorted(self._probabilities(self._raw(X, offset, **kwargs)))

    def decision_function(self, X: Array, *, offset: Array | None = None, **kwargs: Any) -> Array:
        """The raw scores. For two classes, the one score that favours the second."""
        raw = self._raw(X, offset, **kwargs)
        if raw.ndim == 1 or not is_all(self.loss_, Rowwise):
            return raw
        raw = self._sorted(self._by_class(raw))
        return raw[:, 1] - raw[:, 0] if raw.shape[1] == 2 else raw

    def score(
        self, X: Array, y: Array, sample_weight: Array | None = None, offset: Array | None = None
    ) -> float:
        """The accuracy."""
        check_is_fitted(self)
        require_offset(self, offset)
        found = self._from_raw(self._raw(X, offset))
        return float(accuracy_score(y, found, sample_weight=sample_weight))

    def _choose_loss(self, y: Array) -> Loss:
        in_order = getattr(getattr(y, "dtype", None), "ordered", False) and np.asarray(
            y.dtype.categories
        )
        y = self._column_or_table(np.asarray(y))
        check_classification_targets(y)
        self._labels = np.unique(y) if y.ndim == 1 else np.arange(2)
        count, name = len(self._labels), type(self.loss).__name__
        if self.loss is None:
            return CrossEntropyLoss() if count > 2 else BCEWithLogitsLoss()
        if not isinstance(self.loss, Loss):
            return self.loss  # which the objective refuses
        if has_side_data(self.loss) or not classifies(self.loss):
            raise ValueError(f"{name} is not a loss of class labels. Use the regressor.")
        if count > 2 and not is_all(self.loss, Rowwise):
            raise ValueError(
                f"{name} is for two classes, but y has {count}. Use a multiclass loss."
            )
        if self.loss.inputs[1].ordered and in_order is not False:
            self._labels = in_order[np.isin(in_order, self._labels)]
        elif self.loss.inputs[1].ordered and y.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} needs the classes' order. Give numbers or an ordered categorical as y."
            )
        if self.loss._summed_losses[0].ignore_index in range(count):
            raise ValueError(
                f"{name}: leave the rows out, or weigh them 0, instead of ignore_index."
            )
        return self.loss

    def _label(self, objective: Objective, y: Array) -> Array:
        y = np.asarray(y)
        if y.ndim == 2 and y.shape[1] > 1:  # a row may have several labels
            return y.astype(np.float64)
        y, order = y.ravel(), np.argsort(self._labels)
        index = order[np.searchsorted(self._labels, y, sorter=order) % len(order)]
        if (unknown := y[self._labels[index] != y]).size:
            raise ValueError(
                f"y holds the label {unknown.item(0)!r}, which the training set lacks."
            )
        return index.astype(np.float64)

    def _sorted(self, by_class: Array) -> Array:
        return by_class[:, np.argsort(self._labels)] if self.loss_.inputs[1].ordered else by_class

    def _by_class(self, raw: Array) -> Array:
        """A score for each class. Those of an ordinal loss are for the steps between classes."""
        return np.log(self._probabilities(raw)) if self.loss_.inputs[1].ordered else raw

    def _probabilities(self, raw: Array) -> Array:
        p = self._response(raw)
        return np.stack([1 - p, p], axis=1) if p.ndim == 1 else p

    def _response(self, raw: Array) -> Array:
        if not _gives_probabilities(self):
            return raw
        return self._objective_class(self._linked).inverse_link(raw)

    @property
    def _linked(self) -> Loss:
        # As in the boosters' own classifiers, a class that is weighed up becomes more probable.
        loss = self.loss_._summed_losses[0]
        neutral = _REWEIGHING | ({"alpha": None} if isinstance(loss, BinaryFocalLoss) else {})
        return loss.replace(**{k: x for k, x in neutral.items() if k in loss._declared})

    def _from_raw(self, raw: Array) -> Array:
        best = self._by_class(raw).argmax(axis=1) if is_all(self.loss_, Rowwise) else raw > 0
        return self._labels[best.astype(np.intp)]
