"""Sums: of elementwise terms, which are one formula, and of others, which are several calls."""

import xploss
from tests.support.case import Case
from tests.support.terms import log_softmax, with_terms


def two_residuals(_, x, t):
    return (x - t) ** 2 + 0.5 * (abs(x - t) - 0.375 if abs(x - t) > 0.75 else (x - t) ** 2 / 1.5)


def two_entropies(_, logits, target):
    pairs = list(zip(target, log_softmax(logits), strict=True))
    return -sum((t + 0.25 * (t / 2 + 0.5 / len(pairs))) * log_p for t, log_p in pairs)


ADAPTER = {"adapter": "its module has one for each term"}

CASES = [
    Case(
        xploss.MSELoss() + 0.5 * xploss.SmoothL1Loss(0.75),
        two_residuals,
        "one-pass",
        cannot=ADAPTER,
    ),
    with_terms(
        xploss.CrossEntropyLoss() + 0.25 * xploss.CrossEntropyLoss(label_smoothing=0.5),
        two_entropies,
        "two-passes",
        labels=True,
        unusual=True,
        cannot=ADAPTER | {"kernel": "each term is a call of its own"},
    ),
]
