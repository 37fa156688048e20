import numpy as np

import xploss
from tests.support.case import Case
from tests.support.textbook import log, sqrt


def mean(values):
    return sum(values) / len(values)


def root_mean_square(_, pred, target):
    return sqrt(mean([(p - t) ** 2 for p, t in zip(pred, target, strict=True)]))


def scale_invariant(s, pred, target):
    d = [log(p) - log(t) for p, t in zip(pred, target, strict=True)]
    return mean([x**2 for x in d]) - s.lambda_ * mean(d) ** 2


def off_the_bound(*inputs):
    """A number just above −1 would be rounded onto it, and so out of the domain."""
    return [np.maximum(x, -1 + 2.0**-24) for x in inputs]


CASES = [
    Case(xploss.MAPELoss(), lambda _, p, t: abs(p - t) / abs(t)),
    Case(
        xploss.MSLELoss(),
        lambda _, p, t: (log(1 + p) - log(1 + t)) ** 2,
        adjust=off_the_bound,
        landmarks=(lambda _, p, t: np.zeros_like(p), lambda _, p, t: np.e * (1 + t) - 1),
    ),
    Case(xploss.RMSELoss(axis=-1), root_mean_square),
    Case(
        xploss.ScaleInvariantLogLoss(lambda_=0.85),
        scale_invariant,
        shape=(5, 2, 2),
        landmarks=(lambda _, p, t: 3 * t,),
    ),
]
