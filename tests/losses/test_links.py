"""`inverse_link` gives the probability of the labels at which a score is the best one."""

import numpy as np
import pytest
from scipy.optimize import minimize

import xploss

WEIGHTED = {"class_weight": [0.5, 3, 1], "label_smoothing": 0.125}
BINARY = [
    xploss.BCEWithLogitsLoss(),
    xploss.BCEWithLogitsLoss(pos_weight=3, label_smoothing=0.125),
    xploss.BinaryFocalLoss(),
    xploss.BinaryFocalLoss(0.5, alpha=0.25),
    xploss.ExponentialLoss(),
    xploss.ModifiedHuberLoss(),
    xploss.SoftMarginLoss(),
    xploss.SquaredHingeLoss(),
]
MULTICLASS = [
    xploss.CrossEntropyLoss(),
    xploss.CrossEntropyLoss(**WEIGHTED),
    xploss.FocalLoss(),
    xploss.FocalLoss(gamma=0.5, **WEIGHTED),
    xploss.GeneralizedCrossEntropyLoss(),
    xploss.PolyLoss(),
    xploss.PolyLoss(-1),
    xploss.SparsemaxLoss(),
]


def best_score(loss, shares, start):
    def expected(score):
        pred = np.broadcast_to(score.squeeze(), (len(shares), *np.shape(start)))
        value, grad = loss.value_and_grad(pred, np.arange(len(shares)), sample_weight=shares)
        return value, grad.sum(axis=0)

    with xploss.use_kernels(False):
        return minimize(expected, start, jac=True, tol=1e-12).x


@pytest.mark.parametrize("loss", BINARY, ids=repr)
def test_binary(loss):
    scores = [*(best_score(loss, [1 - p, p], 0.0)[0] for p in (0.02, 0.7)), -500, 500]
    got = loss.inverse_link(np, np.array(scores))
    np.testing.assert_allclose(got, [0.02, 0.7, 0, 1], atol=1e-6)


@pytest.mark.parametrize("loss", MULTICLASS, ids=repr)
def test_multiclass(loss):
    shares = [0.05, 0.3, 0.65]
    scores = np.array([best_score(loss, shares, np.zeros(3)), [2000, 0, -np.inf]])
    np.testing.assert_allclose(loss.inverse_link(np, scores), [shares, [1, 0, 0]], atol=1e-6)


def test_a_class_without_weight_gets_no_probability():
    got = xploss.CrossEntropyLoss([1, 0, 3]).inverse_link(np, np.zeros(3))
    np.testing.assert_allclose(got, [0.75, 0, 0.25])
