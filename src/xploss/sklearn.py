"""Losses as scikit-learn scorers.

Do not give a bare loss to `make_scorer`. It passes the target first, and a loss takes it second.
"""

from typing import Any

import numpy as np

from xploss._backends.host import as_numpy
from xploss._extras import require
from xploss._loss import Agreement, Loss, Rowwise
from xploss._loss.tools import columns_for, require_loss
from xploss.losses import NLLLoss
from xploss.typing import Array

require("sklearn", extra="sklearn")

from sklearn.base import is_classifier  # noqa: E402
from sklearn.pipeline import Pipeline  # noqa: E402
from sklearn.utils.metadata_routing import MetadataRequest  # noqa: E402

__all__ = ["Scorer", "scorer"]


class Scorer:
    """The negated loss of an estimator's predictions. `scorer(loss)` makes one."""

    def __init__(self, loss: Loss) -> None:
        require_loss("scorer", loss)
        if loss.reduction == "none":
            raise ValueError('A score is one number, so it cannot have reduction="none".')
        self.loss = loss
        self._weight_request: bool | str | None = True

    def __call__(
        self, estimator: Any, X: Array, y: Array, sample_weight: Array | None = None
    ) -> float:
        loss = self.loss
        if len(loss.inputs) > 2:
            targets = columns_for(loss, y if hasattr(y, "shape") else np.array(y))
        else:
            targets = (_indices(estimator.classes_, y) if is_classifier(estimator) else y,)
        targets = tuple(np.asarray(as_numpy(x, "y")) for x in targets)
        pred = (_classified if is_classifier(estimator) else _regressed)(loss, estimator, X)
        if pred.size == targets[0].size and not isinstance(loss._summed_losses[0], Rowwise):
            pred = pred.reshape(targets[0].shape)  # either may be a column
        return -float(loss(pred, *targets, sample_weight=sample_weight))

    def __repr__(self) -> str:
        return f"xploss.sklearn.scorer({self.loss!r})"

    def set_score_request(self, *, sample_weight: bool | str | None) -> "Scorer":
        """Under metadata routing: whether to take weights, as it does by default, or their name."""
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        """What scikit-learn's metadata routing asks of a scorer."""
        request = MetadataRequest(owner=self)
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def _accept_sample_weight(self) -> bool:
        """A search with several scorers asks each of them this."""
        return True


def scorer(loss: Loss) -> Scorer:
    """Turns a loss into a `scoring` for `cross_val_score` and the searches. Greater is better.

    Examples:
        >>> from sklearn.dummy import DummyRegressor
        >>> zero = DummyRegressor().fit([[0.0]], [0.0])
        >>> xploss.sklearn.scorer(xploss.QuantileLoss(0.9))(zero, [[0.0]], [1.0])
        -0.9
    """
    return Scorer(loss)


def _indices(classes: Array, y: Array) -> Array:
    """The place of each label among the estimator's classes."""
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] > 1:  # a row may have several labels
        return y
    matches = y.reshape(-1, 1) == np.asarray(classes)
    if not (known := matches.any(axis=1)).all():
        raise ValueError(f"y holds the label {y[~known].item(0)!r}, which the estimator never saw.")
    return matches.argmax(axis=1)


def _was_fitted_with(estimator: Any, loss: Loss) -> bool:
    """Whether it ends in one of `xploss.boosting`, whose raw scores are those of this loss."""
    if isinstance(estimator, Pipeline):
        return _was_fitted_with(estimator[-1], loss)
    if hasattr(estimator, "best_estimator_"):
        return _was_fitted_with(estimator.best_estimator_, loss)
    return isinstance(own := getattr(estimator, "loss_", None), Loss) and own == loss


def _classified(loss: Loss, estimator: Any, X: Array) -> Array:
    """A classifier's response, in the form that the loss takes."""
    term = loss._summed_losses[0]
    by_row, (low, high) = isinstance(term, Rowwise), loss.inputs[0].domain.bounds
    linked = hasattr(term, "inverse_link")
    of_logs = isinstance(term, NLLLoss)
    of_margins = isinstance(term, Agreement) or (by_row and not linked and not of_logs)
    of_scores = (low, high) == (-np.inf, np.inf) and (linked or of_margins)
    if of_scores and not hasattr(term, "link") and hasattr(estimator, "decision_function"):
        own = _was_fitted_with(estimator, loss)
        if own or of_margins or not hasattr(estimator, "predict_proba"):
            scores = estimator.decision_function(X)
            return np.stack([-scores, scores], 1) / 2 if by_row and scores.ndim == 1 else scores

    p = np.asarray(estimator.predict_proba(X))
    if p.ndim == 3:  # a pair of columns for each of several labels
        p = p[..., 1].T
    elif p.shape[1] == 2 and not by_row:
        p = p[:, 1]
    # As in scikit-learn's log_loss, so that a model which is sure and wrong can still be ranked.
    eps = np.finfo(p.dtype).eps
    p = np.clip(p.astype(np.float64), eps, 1 - eps)
    if hasattr(term, "link"):
        return term.link(np, p)
    return np.log(p if by_row else p / (1 - p)) if of_scores or of_logs else p


def _regressed(loss: Loss, estimator: Any, X: Array) -> Array:
    """The raw scores for which the loss's link gives a regressor's predictions."""
    pred, term = np.asarray(estimator.predict(X), np.float64), loss._summed_losses[0]
    if not hasattr(term, "inverse_link"):
        return pred
    # Bisects over all floats, whose bits are in their order. A link rises with each score.
    bits = np.zeros(pred.shape, np.int64)
    with np.errstate(all="ignore"):
        sign = np.where(term.inverse_link(np, np.zeros_like(pred)) > pred, -1.0, 1.0)
        for bit in reversed(range(63)):
            trial = bits | (1 << bit)
            short = sign * term.inverse_link(np, sign * trial.view(np.float64)) <= sign * pred
            bits = np.where(short, trial, bits)
        raw = sign * bits.view(np.float64)
        missed = ~np.isclose(term.inverse_link(np, raw), pred, rtol=1e-6, atol=1e-300)
    if missed.any():
        raise ValueError(
            f"{type(loss).__name__}: the estimator predicts {pred[missed][0]}, which is outside "
            "the range of the loss's link."
        )
    return raw
