"""Losses as scikit-learn scorers.

Do not give a bare loss to `make_scorer`. It passes the target first, and a loss takes it second.
"""

from typing import Any

import numpy as np

from xploss._backends.host import as_numpy
from xploss._extras import require
from xploss._loss import Agreement, Loss, Rowwise
from xploss._loss.tools import (
    columns_for,
    has_side_data,
    raw_scores_for,
    require_loss,
    require_offset,
)
from xploss.losses import (
    CoxLoss,
    ExpectileLoss,
    NLLLoss,
    NormalCRPSLoss,
    NormalNLLLoss,
    QuantileLoss,
)
from xploss.typing import Array

require("sklearn", extra="sklearn")

from sklearn.base import is_classifier  # noqa: E402
from sklearn.pipeline import Pipeline  # noqa: E402
from sklearn.utils.metadata_routing import MetadataRequest  # noqa: E402

__all__ = ["Scorer", "scorer"]


_VALUES = "values of the target"
_LOG_HAZARDS = "log hazard ratios"


class Scorer:
    """The negated loss of an estimator's predictions. `scorer(loss)` makes one."""

    raw = False
    _weight_request: bool | str | None = True
    _offset_request: bool | str | None = True

    def __init__(self, loss: Loss, raw: bool = False) -> None:
        require_loss("scorer", loss)
        if loss.reduction == "none":
            raise ValueError('A score is one number, so it cannot have reduction="none".')
        self.loss, self.raw = loss, raw

    def __call__(
        self,
        estimator: Any,
        X: Array,
        y: Array,
        sample_weight: Array | None = None,
        offset: Array | None = None,
    ) -> float:
        loss, (estimator, X) = self.loss, _last_step(estimator, X)
        require_offset(estimator, offset)
        if offset is not None and not hasattr(estimator, "has_offset_"):
            raise TypeError(f"{type(estimator).__name__} cannot predict with an offset.")
        keywords = {} if offset is None else {"offset": offset}
        if has_side_data(loss):
            targets = columns_for(loss, y if hasattr(y, "shape") else np.array(y))
        else:
            targets = (
                _indices(_classes(loss, estimator, y), y) if is_classifier(estimator) else y,
            )
        targets = tuple(x if x is None else np.asarray(as_numpy(x, "y")) for x in targets)
        if self.raw:
            pred = np.asarray(estimator.predict(X, **keywords))
        elif is_classifier(estimator):
            pred = _classified(loss, estimator, X, _classes(loss, estimator, y), **keywords)
        else:
            pred = _regressed(loss, estimator, X, **keywords)
        if pred.size == targets[0].size and not isinstance(loss._summed_losses[0], Rowwise):
            pred = pred.reshape(targets[0].shape)  # either may be a column
        return -float(loss(pred, *targets, sample_weight=sample_weight))

    def __repr__(self) -> str:
        return f"xploss.sklearn.scorer({self.loss!r}{', raw=True' * self.raw})"

    def set_score_request(self, **requests: bool | str | None) -> "Scorer":
        """Under metadata routing: whether to take `sample_weight` and `offset`, or their names.

        By default it takes both.
        """
        self._weight_request = requests.pop("sample_weight", self._weight_request)
        self._offset_request = requests.pop("offset", self._offset_request)
        if requests:
            raise TypeError(f"A scorer takes sample_weight and offset, and not {min(requests)}.")
        return self

    def get_metadata_routing(self) -> Any:
        """What scikit-learn's metadata routing asks of a scorer."""
        request = MetadataRequest(owner=self)
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        request.score.add_request(param="offset", alias=self._offset_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """A search with several scorers asks each of them this."""
        return True


def scorer(loss: Loss, *, raw: bool = False) -> Scorer:
    """Turns a loss into a `scoring` for `cross_val_score` and the searches. Greater is better.

    Args:
        loss: The loss.
        raw: Whether the estimator's `predict` gives just what the loss takes, such as log hazard
            ratios for `CoxLoss`. Otherwise the scorer works that out, or raises.

    Examples:
        >>> from sklearn.dummy import DummyRegressor
        >>> zero = DummyRegressor().fit([[0.0]], [0.0])
        >>> xploss.sklearn.scorer(xploss.QuantileLoss(0.9))(zero, [[0.0]], [1.0])
        -0.9
    """
    return Scorer(loss, raw)


def _last_step(estimator: Any, X: Array) -> tuple[Any, Array]:
    """The estimator at the end of any searches and pipelines, and the features that it gets."""
    if isinstance(estimator, Pipeline):
        return _last_step(estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X)
    if hasattr(estimator, "best_estimator_"):
        return _last_step(estimator.best_estimator_, X)
    return estimator, X


def _classes(loss: Loss, estimator: Any, y: Array) -> Array:
    """The estimator's classes, in the order in which the loss numbers them."""
    classes, kind = estimator.classes_, getattr(y, "dtype", None)
    if loss.inputs[1].ordered and getattr(kind, "ordered", False):
        in_order = np.asarray(kind.categories)  # type: ignore[union-attr]
        return in_order[np.isin(in_order, classes)]
    if loss.inputs[1].ordered and np.asarray(classes).dtype.kind not in "biuf":
        raise ValueError(
            f"{type(loss).__name__} needs the classes' order. Give numbers or an ordered "
            "categorical as y."
        )
    return classes


def _indices(classes: Array, y: Array) -> Array:
    """The place of each label among the estimator's classes."""
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] > 1:  # a row may have several labels
        return y
    matches = y.reshape(-1, 1) == np.asarray(classes)
    if not (known := matches.any(axis=1)).all():
        raise ValueError(f"y holds the label {y[~known].item(0)!r}, which the estimator never saw.")
    return matches.argmax(axis=1)


def _fitted_loss(estimator: Any) -> Loss | None:
    """That of an estimator of `xploss.boosting`."""
    return own if isinstance(own := getattr(estimator, "loss_", None), Loss) else None


def _classified(loss: Loss, estimator: Any, X: Array, classes: Array, **keywords: Array) -> Array:
    """A classifier's response, in the form that the loss takes."""
    term = loss._summed_losses[0]
    by_row, (low, high) = isinstance(term, Rowwise), loss.inputs[0].domain.bounds
    linked = hasattr(term, "inverse_link")
    of_logs = isinstance(term, NLLLoss)
    of_margins = isinstance(term, Agreement) or (by_row and not linked and not of_logs)
    of_scores = (low, high) == (-np.inf, np.inf) and (linked or of_margins)
    if of_scores and not hasattr(term, "link") and hasattr(estimator, "decision_function"):
        own = _fitted_loss(estimator) == loss
        if own or of_margins or not hasattr(estimator, "predict_proba"):
            scores = estimator.decision_function(X, **keywords)
            return np.stack([-scores, scores], 1) / 2 if by_row and scores.ndim == 1 else scores

    p = np.asarray(estimator.predict_proba(X, **keywords))
    if p.ndim == 3:  # a pair of columns for each of several labels
        p = p[..., 1].T
    elif p.shape[1] == 2 and not by_row:
        p = p[:, 1]
    # As in scikit-learn's log_loss, so that a model which is sure and wrong can still be ranked.
    eps = np.finfo(p.dtype).eps
    p = np.clip(p.astype(np.float64), eps, 1 - eps)
    if hasattr(term, "link"):
        return term.link(np, p[:, _indices(estimator.classes_, classes)])
    return np.log(p if by_row else p / (1 - p)) if of_scores or of_logs else p


def _regressed(loss: Loss, estimator: Any, X: Array, **keywords: Array) -> Array:
    """The raw scores for which the loss's link gives a regressor's predictions."""
    needed, given = _taken_by(loss), _predicted_by(estimator)
    pred = np.asarray(estimator.predict(X, **keywords), np.float64)
    if (given, needed) == ("hazard ratios", _LOG_HAZARDS):
        return np.log(pred)
    # Of an unknown estimator, columns are taken to be what the loss needs.
    if given != needed and (given or needed == _LOG_HAZARDS):
        raise ValueError(
            f"{type(loss).__name__} scores {needed}, but {type(estimator).__name__} predicts "
            f"{given or 'something that may not be those'}. If its predict gives just what the "
            "loss takes, use scorer(loss, raw=True)."
        )
    return raw_scores_for(loss, pred, "the estimator predicts")


def _taken_by(loss: Loss) -> str:
    """What a regressor for this loss predicts, in words."""
    term = loss._summed_losses[0]
    if isinstance(term, QuantileLoss | ExpectileLoss) and np.ndim(levels := term._parameters[0]):
        kind = "quantiles" if isinstance(term, QuantileLoss) else "expectiles"
        return f"the {kind} {np.asarray(levels).tolist()}"
    if term.inputs[0].components:
        family = NormalNLLLoss if type(term) is NormalCRPSLoss else type(term)
        return f"the parameters of {family.__name__}"
    return _LOG_HAZARDS if isinstance(term, CoxLoss) else _VALUES


def _predicted_by(estimator: Any) -> str | None:
    """As `_taken_by`, or None if that is not known."""
    if own := _fitted_loss(estimator):
        return _taken_by(own)
    settings = estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}
    if callable(objective := settings.get("objective")):
        made_from = getattr(getattr(objective, "__self__", None), "loss", None)
        has_link = isinstance(made_from, Loss) and hasattr(
            made_from._summed_losses[0], "inverse_link"
        )
        return "raw scores" if has_link else _taken_by(made_from) if made_from else None
    if np.size(levels := settings.get("quantile_alpha", ())) > 1:
        return _taken_by(QuantileLoss(levels))
    return "hazard ratios" if objective == "survival:cox" else None
