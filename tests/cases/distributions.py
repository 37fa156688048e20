import numpy as np
from mpmath import mp

import xploss
from tests.support.case import Case
from tests.support.terms import exp, lgamma, log, ndtr, with_terms


def normal(_, pred, t):
    return ((t - pred[0]) / exp(pred[1])) ** 2 / 2 + pred[1] + log(2 * mp.pi) / 2


def laplace(_, pred, t):
    return abs(t - pred[0]) / exp(pred[1]) + pred[1] + log(2)


def crps(_, pred, t):
    z = (t - pred[0]) / exp(pred[1])
    density = exp(-(z**2) / 2) / mp.sqrt(2 * mp.pi)
    return exp(pred[1]) * (z * (2 * ndtr(z) - 1) + 2 * density - 1 / mp.sqrt(mp.pi))


def student(_, pred, t):
    df, z = exp(pred[2]), (t - pred[0]) / exp(pred[1])
    constant = lgamma(df / 2) - lgamma((df + 1) / 2) + log(df * mp.pi) / 2
    return (df + 1) / 2 * log(1 + z**2 / df) + pred[1] + constant


def negative_binomial(_, pred, t):
    mean, r = map(exp, pred)
    return r * log(1 + mean / r) + t * log(1 + r / mean) + lgamma(r) + lgamma(t + 1) - lgamma(t + r)


def moderate(x, exponent):
    """The same digits, between 2 to the powers of ±exponent."""
    digits, power = np.frexp(x)
    return np.ldexp(digits, np.fmod(power, exponent))


def logs_from(first):
    """Keeps the logarithms within ±32, and the rest within 2⁴⁰ of 1."""

    def adjust(pred, target):
        pred = moderate(pred, 40)
        pred[..., first:] = np.fmod(pred[..., first:], 32)
        return pred, moderate(target, 40)

    return adjust


def on_target(_, pred, target):
    return np.concatenate([target[..., None], pred[..., 1:]], axis=-1)


PAIRS = {"shape": (3, 2, 2), "adjust": logs_from(1), "landmarks": (on_target,)}

CASES = [
    Case(xploss.NormalNLLLoss(), normal, **PAIRS),
    Case(xploss.LaplaceNLLLoss(), laplace, **PAIRS),
    with_terms(xploss.NormalCRPSLoss(), crps, **PAIRS),
    with_terms(xploss.StudentTNLLLoss(), student, **PAIRS | {"shape": (3, 2, 3)}),
    with_terms(
        xploss.NegativeBinomialNLLLoss(), negative_binomial, shape=(3, 2, 2), adjust=logs_from(0)
    ),
]
