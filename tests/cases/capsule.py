import numpy as np

import xploss
from tests.support.case import Case
from tests.support.textbook import length


def margin(s, v, t):
    return t * max(0, s.m_plus - v) ** 2 + s.lambda_ * (1 - t) * max(0, v - s.m_minus) ** 2


def capsule_margin(s, vector, t):
    return margin(s, length(vector), t)


def shorten(pred, target):
    return pred / 5, target


LENGTHS = (lambda s, v, _: s.m_plus + 0 * v, lambda s, v, _: s.m_minus + 0 * v)
VECTORS = (
    lambda s, v, _: s.m_plus * v / np.linalg.norm(v, axis=-1, keepdims=True),
    lambda s, v, _: s.m_minus * v / np.linalg.norm(v, axis=-1, keepdims=True),
)
SETTINGS = {"m_plus": 0.75, "m_minus": 0.25, "lambda_": 0.375}

CASES = [
    Case(xploss.MarginLoss(), margin, "labels", labels=True, landmarks=LENGTHS, typical=True),
    Case(xploss.MarginLoss(**SETTINGS), margin, "soft", landmarks=LENGTHS),
    Case(
        xploss.CapsuleMarginLoss(),
        capsule_margin,
        "labels",
        labels=True,
        adjust=shorten,
        landmarks=VECTORS,
        smooth_at_zero=False,
        typical=True,
    ),
    Case(
        xploss.CapsuleMarginLoss(**SETTINGS),
        capsule_margin,
        "soft",
        adjust=shorten,
        landmarks=VECTORS,
        smooth_at_zero=False,
    ),
]
