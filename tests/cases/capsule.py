from mpmath import sqrt

import xploss
from tests.support.case import Case


def margin(s, v, t):
    return t * max(0, s.m_plus - v) ** 2 + s.lambda_ * (1 - t) * max(0, v - s.m_minus) ** 2


def capsule_margin(s, vector, t):
    return margin(s, sqrt(sum(x**2 for x in vector)), t)


def shorten(pred, target):
    return pred / 5, target


CASES = [
    Case(xploss.MarginLoss(), margin, "labels", labels=True, typical=True),
    Case(xploss.MarginLoss(0.75, 0.25, 0.375), margin, "soft"),
    Case(
        xploss.CapsuleMarginLoss(),
        capsule_margin,
        "labels",
        labels=True,
        adjust=shorten,
        typical=True,
    ),
    Case(xploss.CapsuleMarginLoss(0.75, 0.25, 0.375), capsule_margin, "soft", adjust=shorten),
]
