import xploss
from tests.cases.regression import errors_of
from tests.support.case import Case
from tests.support.textbook import log


def expectile(s, p, t):
    return (s.expectile_alpha if p < t else 1 - s.expectile_alpha) * (p - t) ** 2


CASES = [
    Case(xploss.ExpectileLoss(0.8), expectile),
    Case(
        xploss.CauchyLoss(0.75),
        lambda s, p, t: log(1 + ((p - t) / s.scale) ** 2 / 2),
        landmarks=errors_of(0.75 * 2**0.5),
    ),
    Case(
        xploss.TukeyLoss(2.5),
        lambda s, p, t: s.c**2 / 6 * (1 - max(0, 1 - ((p - t) / s.c) ** 2) ** 3),
        landmarks=errors_of(2.5),
    ),
]
