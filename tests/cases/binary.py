import mpmath
import numpy as np

import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log


def logistic(s, x, t):
    t = (1 - s.label_smoothing) * t + s.label_smoothing / 2
    weight = 1 if s.pos_weight is None else s.pos_weight
    return weight * t * log(1 + exp(-x)) + (1 - t) * log(1 + exp(x))


def multi_label(s, logits, targets):
    terms = zip(s.class_weight, logits, targets, strict=True)
    total = sum(w * (t * log(1 + exp(-x)) + (1 - t) * log(1 + exp(x))) for w, x, t in terms)
    return total / len(logits)


def floored_bce(s, p, t):
    def value(p):
        return -t * max(log(p), -100) - (1 - t) * max(log(1 - p), -100)

    if p * (1 - p) > 1e-12:
        return value(p)
    # Here the gradient is not the value's slope. The oracle's steps are far below float64's, so
    # take the value at the input itself, and add the floored gradient's integral from there.
    given = mpmath.mpf(float(p))
    return value(given) + (p - given) * ((p + given) / 2 - t) / 1e-12


def focal(s, x, t):
    p, q = 1 / (1 + exp(-x)), 1 / (1 + exp(x))
    # Far in a tail, log(1 + y) is y to more digits than mpmath is working with.
    if_yes, if_no = (y if y < mpmath.mp.eps**0.5 else log(1 + y) for y in (exp(-x), exp(x)))

    def value(yes, no):
        weight = 1 if s.alpha is None else s.alpha * yes + (1 - s.alpha) * no
        return weight * exp(s.gamma * log(yes * q + no * p)) * (yes * if_yes + no * if_no)

    label = mpmath.nint(t)
    if abs(t - label) != 2.0**-100:
        return value(t, 1 - t)
    # The oracle's step from a hard label can exceed 1 − pₜ. Take a shorter one, and scale it up.
    shorter = q if label else p
    step, start = (t - label) * shorter, value(label, 1 - label)
    return start + (value(label + step, 1 - label - step) - start) / shorter


FLOORS = tuple(lambda s, p, t, x=x: np.full(p.shape, x) for x in (1e-12, 1 - 1e-12, np.exp(-100)))

CASES = [
    Case(xploss.BCEWithLogitsLoss(), logistic),
    Case(xploss.BCEWithLogitsLoss([0.5, 1, 2, 7], label_smoothing=0.125), logistic, "weighted"),
    Case(xploss.MultiLabelSoftMarginLoss([0.5, 1, 2, 7]), multi_label),
    Case(xploss.BCELoss(), floored_bce, landmarks=FLOORS),
    Case(xploss.BinaryFocalLoss(), focal),
    Case(xploss.BinaryFocalLoss(0.375, alpha=0.25), focal, "balanced"),
]
