"""Intervals. An observed time has no derivative by one bound, and has tests of its own."""

import numpy as np

import xploss
from tests.cases.distributions import moderate
from tests.support.terms import exp, log, ndtr, with_terms

SURVIVAL = {
    "normal": lambda z: ndtr(-z),
    "logistic": lambda z: 1 / (1 + exp(z)),
    "extreme": lambda z: exp(-exp(z)),
}


def aft(s, x, lower, upper):
    a, b = ((log(t) - x) / s.aft_loss_distribution_scale for t in (lower, upper))
    if s.aft_loss_distribution == "normal" and b < 0:  # or 1 would swallow the tail
        a, b = -b, -a
    elif s.aft_loss_distribution != "normal" and b < -200:  # where both tails are exp(z)
        return -log(exp(b) - exp(a))
    survival = SURVIVAL[s.aft_loss_distribution]
    return -log(survival(a) - survival(b))


def intervals(pred, lower, ratio):
    lower = moderate(lower, 20)
    return np.fmod(pred, 32), lower, lower * (1 + moderate(ratio, 12))


CASES = [
    with_terms(xploss.AFTLoss(name, 1.25), aft, name, adjust=intervals, steep=name == "extreme")
    for name in SURVIVAL
]
