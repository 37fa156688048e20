import heapq

import numpy as np

import xploss
from tests.support.case import Case

CLASS_WEIGHT = [0.5, 2.0, 1.25, 3.0]


def hinge(_, scores, target):
    leaders = heapq.nlargest(2, range(len(scores)), scores.__getitem__)  # no other can be the rival

    def of_label(y):
        return max(scores[j] + (j != y) for j in (y, *leaders)) - scores[y]

    return sum(t * of_label(y) for y, t in enumerate(target))


def perceptron(_, scores, target):
    top = max(scores)
    return sum(t * (top - x) for x, t in zip(scores, target, strict=True))


def multi_margin(s, scores, target):
    pairs = list(zip(scores, target, strict=True))
    own = sum(t * x for x, t in pairs)
    weight = sum(t * w for w, t in zip(s.class_weight, target, strict=True))
    return weight * sum((1 - t) * max(0, s.margin + x - own) ** s.p for x, t in pairs) / len(pairs)


def tied(s, scores, target):
    return np.zeros_like(scores)


def one_ahead(s, scores, target):
    return 1.0 * (target == target.max(axis=-1, keepdims=True))


def at_the_margin(s, scores, target):
    """The likeliest class alone has a score, which makes the expected score equal the margin."""
    return s.margin * one_ahead(s, scores, target) / target.max(axis=-1, keepdims=True)


CASES = [
    Case(xploss.MulticlassHingeLoss(), hinge, "labels", labels=True, landmarks=(tied, one_ahead)),
    Case(xploss.MulticlassHingeLoss(), hinge, "dense", landmarks=(tied, one_ahead)),
    Case(xploss.MulticlassPerceptronLoss(), perceptron, labels=True, landmarks=(tied,)),
    Case(
        xploss.MultiMarginLoss(1, 0.75, class_weight=CLASS_WEIGHT),
        multi_margin,
        "labels",
        labels=True,
        landmarks=(at_the_margin,),
    ),
    Case(
        xploss.MultiMarginLoss(2, 0.75, class_weight=CLASS_WEIGHT),
        multi_margin,
        "squared-dense",
        landmarks=(at_the_margin,),
    ),
]
