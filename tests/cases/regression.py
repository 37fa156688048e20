import mpmath

import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log, sqrt


def summed_squares(_, pred, target):
    return sum((p - t) ** 2 for p, t in zip(pred, target, strict=True))


def huber(s, p, t):
    error = abs(p - t)
    return error**2 / 2 if error <= s.delta else s.delta * (error - s.delta / 2)


def smooth_l1(s, p, t):
    error = abs(p - t)
    return error**2 / (2 * s.beta) if error < s.beta else error - s.beta / 2


def pseudo_huber(s, p, t):
    return s.delta**2 * (sqrt(1 + ((p - t) / s.delta) ** 2) - 1)


def pinball(s, p, t):
    return max(s.quantile * (t - p), (s.quantile - 1) * (t - p))


def insensitive(s, p, t):
    return max(0, abs(p - t) - s.epsilon)


def errors_of(*sizes):
    """Landmarks at these distances from the target, on both sides."""
    return tuple(lambda _, p, t, r=sign * size: t + r for size in sizes for sign in (-1, 1))


CASES = [
    Case(xploss.MSELoss(), lambda _, p, t: (p - t) ** 2, typical=True),
    Case(xploss.SumSquaredErrorLoss(), summed_squares, typical=True),
    Case(xploss.HalfSumSquaredErrorLoss(), lambda *args: summed_squares(*args) / 2),
    Case(xploss.L1Loss(), lambda _, p, t: abs(p - t)),
    Case(xploss.HuberLoss(delta=0.75), huber, landmarks=errors_of(0.75)),
    Case(xploss.SmoothL1Loss(beta=0.75), smooth_l1, landmarks=errors_of(0.75)),
    Case(xploss.PseudoHuberLoss(delta=2.5), pseudo_huber, landmarks=errors_of(2.5)),
    Case(
        xploss.CharbonnierLoss(epsilon=0.03),
        lambda s, p, t: sqrt((p - t) ** 2 + s.epsilon**2),
        landmarks=errors_of(0.03),
    ),
    Case(
        xploss.LogCoshLoss(),
        lambda _, p, t: log((exp(p - t) + exp(t - p)) / 2),
        landmarks=errors_of(22),
    ),
    Case(xploss.QuantileLoss(0.3), pinball),
    Case(
        xploss.QuantileLoss([0.05, 0.25, 0.5, 0.9]),
        pinball,
        "vector",
        adjust=lambda p, t: (p, t[..., 0]),
        landmarks=(lambda _, p, t: t[..., None] + 0 * p,),
    ),
    Case(xploss.LpLoss(p=2.7), lambda s, p, t: abs(p - t) ** s.p),
    Case(xploss.LpLoss(p=0.6), lambda s, p, t: abs(p - t) ** s.p, "concave"),
    Case(xploss.EpsilonInsensitiveLoss(0.75), insensitive, landmarks=errors_of(0.75)),
    Case(
        xploss.SquaredEpsilonInsensitiveLoss(0.75),
        lambda *args: insensitive(*args) ** 2,
        landmarks=errors_of(0.75),
    ),
    Case(
        xploss.PeriodicLoss(period=2.5),
        lambda s, p, t: 1 - mpmath.cospi(2 * (p - t) / s.period),
        landmarks=errors_of(0.625, 1.25, 7.5),
        cannot={"limit": "an infinite error has no phase"},
    ),
]
