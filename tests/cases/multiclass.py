import itertools

import numpy as np
from mpmath import mpf

import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log, log_softmax

CLASS_WEIGHT = [0.5, 2.0, 1.25, 3.0]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def weighted(s, target):
    count, smoothing = len(target), getattr(s, "label_smoothing", None) or 0
    weights = getattr(s, "class_weight", None) or [1] * count
    pairs = zip(weights, target, strict=True)
    return [w * ((1 - smoothing) * t + mpf(smoothing) / count) for w, t in pairs]


def nll(s, log_probabilities, target):
    return -dot(weighted(s, target), log_probabilities)


def categorical_cross_entropy(s, probabilities, target):
    return -dot(weighted(s, target), map(log, probabilities))


def softmax(logits):
    powers = [exp(x) for x in logits]
    total = sum(powers)
    return [power / total for power in powers]


def focal(s, logits, target):
    terms = zip(weighted(s, target), softmax(logits), log_softmax(logits), strict=True)
    return -s.alpha * sum(t * (1 - p) ** s.gamma * log_p for t, p, log_p in terms if t)


def generalized_cross_entropy(s, logits, target):
    normaliser = exp(s.q * log(sum(map(exp, logits))))
    return dot(target, [(1 - exp(s.q * x) / normaliser) / s.q for x in logits])


def poly(s, logits, target):
    terms = zip(target, softmax(logits), log_softmax(logits), strict=True)
    return sum(t * (s.epsilon * (1 - p) - log_p) for t, p, log_p in terms)


def sparsemax(_, logits, target):
    sums = itertools.accumulate(sorted(logits, reverse=True))
    threshold = max((total - 1) / count for count, total in enumerate(sums, 1))
    p = [max(x - threshold, 0) for x in logits]
    conjugate = dot(p, logits) - dot(p, p) / 2
    return sum(target) * conjugate - dot(target, logits) + dot(target, target) / 2


EVEN_ODDS = (lambda s, x, t: np.log([3.0, 1.0, 1.0, 1.0]) + 0 * x,)
EDGES_OF_SUPPORT = (
    lambda s, x, t: np.array([0.75, 0.25, 0.0, -0.5]) + 0 * x,
    lambda s, x, t: t / t.sum(axis=-1, keepdims=True) - 2,
)

CASES = [
    Case(xploss.NLLLoss(CLASS_WEIGHT), nll, "labels", labels=True),
    Case(xploss.NLLLoss(CLASS_WEIGHT), nll, "dense"),
    Case(xploss.CategoricalCrossEntropyLoss(), categorical_cross_entropy, "labels", labels=True),
    Case(xploss.CategoricalCrossEntropyLoss(0.125), categorical_cross_entropy, "dense"),
    Case(
        xploss.FocalLoss(0.75, 0.5, class_weight=CLASS_WEIGHT),
        focal,
        "labels",
        labels=True,
        landmarks=EVEN_ODDS,
    ),
    Case(
        xploss.FocalLoss(0.75, 3.0, 0.125, class_weight=CLASS_WEIGHT),
        focal,
        "dense",
        landmarks=EVEN_ODDS,
    ),
    Case(xploss.GeneralizedCrossEntropyLoss(0.75), generalized_cross_entropy, labels=True),
    Case(xploss.PolyLoss(1.5), poly),
    Case(
        xploss.SparsemaxLoss(),
        sparsemax,
        "labels",
        labels=True,
        landmarks=EDGES_OF_SUPPORT,
        cannot={"derive": "it sorts"},
    ),
    Case(
        xploss.SparsemaxLoss(),
        sparsemax,
        "dense",
        landmarks=EDGES_OF_SUPPORT,
        cannot={"derive": "it sorts"},
    ),
]
