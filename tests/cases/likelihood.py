import numpy as np
from mpmath import mp, mpf

import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log


def poisson(s, x, t):
    value = exp(x) - t * x if s.log_input else x - t * log(x + s.eps)
    if s.full == "exact":
        return value + mp.loggamma(t + 1)
    return value + (t * log(t) - t + log(2 * mp.pi * t) / 2 if s.full and t > 1 else 0)


def tweedie(s, x, t):
    a, b = 1 - mpf(s.power), 2 - mpf(s.power)
    constant = exp(b * log(t)) / (a * b) if t > 0 else 0
    return constant - t * exp(a * x) / a + exp(b * x) / b


def gamma(_, x, t):
    return x - log(t) + t / exp(x) - 1


def gaussian(s, mean, t, var):
    return (log(2 * mp.pi * var if s.full else var) + (mean - t) ** 2 / var) / 2


def generalized_kl(_, pred, target):
    return sum(t * (log(t) - x) - t + exp(x) for x, t in zip(pred, target, strict=True))


def log_target_plus(*gaps):
    return tuple(lambda _, x, t, gap=gap: np.log(t) + gap for gap in gaps)


def counted(x, t):
    """A count that is not 0 is at least an eighth."""
    return x, np.where(t < 0.125, 0, t)


CASES = [
    Case(xploss.PoissonNLLLoss(), poisson, landmarks=log_target_plus(0)),
    Case(xploss.PoissonNLLLoss(full=True), poisson, "full", landmarks=log_target_plus(-1, 0, 1)),
    Case(xploss.PoissonNLLLoss(log_input=False, full=True, eps=1e-3), poisson, "rate"),
    Case(
        xploss.PoissonNLLLoss(full="exact"),
        poisson,
        "exact",
        adjust=counted,
        landmarks=log_target_plus(0),
    ),
    Case(xploss.GammaLoss(), gamma, landmarks=log_target_plus(-1, 0, 1)),
    Case(xploss.TweedieLoss(1.2), tweedie, landmarks=log_target_plus(-5, -1.25, 0, 1.25, 5)),
    Case(xploss.TweedieLoss(3.3), tweedie, "steep", landmarks=log_target_plus(-0.43, 0, 0.43)),
    # Without a floor, below which the variance's gradient is by design not the value's.
    Case(
        xploss.GaussianNLLLoss(eps=0),
        gaussian,
        landmarks=(lambda _, p, t, var: t + np.sqrt(var),),
    ),
    Case(
        xploss.GaussianNLLLoss(full=True, eps=0),
        gaussian,
        "shared",
        adjust=lambda p, t, var: (p, t, var[..., 0]),
    ),
    Case(xploss.KLDivLoss(), lambda _, x, t: t * (log(t) - x), landmarks=log_target_plus(0, 1)),
    Case(
        xploss.KLDivLoss(log_target=True),
        lambda _, x, t: exp(t) * (t - x),
        "log",
        landmarks=(lambda _, x, t: t + 1,),
    ),
    Case(
        xploss.GeneralizedKLLoss(),
        generalized_kl,
        shape=(3, 2, 2),
        landmarks=log_target_plus(0),
    ),
]
