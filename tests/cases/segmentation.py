"""Each definition is for two classes on the last axis."""

from types import SimpleNamespace

import xploss
from tests.cases import binary
from tests.cases.overlap import dice, distinct_volumes, generalized_dice, jaccard, tversky
from tests.support.terms import Term, exp, log, log_softmax, with_terms

OVERLAPS = {
    xploss.DiceLoss: dice,
    xploss.TverskyLoss: tversky,
    xploss.GeneralizedDiceLoss: generalized_dice,
}


def log_probabilities(s, x):
    if s.sigmoid:
        return [-log(1 + exp(-logit)) for logit in x]
    return [y for i in range(0, len(x), 2) for y in log_softmax(x[i : i + 2])]


def mean_overlap(s, overlap, settings, x, t):
    p, classes = [*map(exp, log_probabilities(s, x))], range(not s.include_background, 2)
    if overlap is generalized_dice:
        return overlap(settings, p, t)
    return sum(overlap(settings, p[c::2], t[c::2]) for c in classes) / len(classes)


def segmentation(s, x, t):
    both = 1 * s.overlap
    pairs = zip(both.coefficients, both.terms, strict=True)
    return sum(mean_overlap(s, OVERLAPS[type(term)], term, x, t) * factor for factor, term in pairs)


def dice_term(s, x, t):
    settings = type(s)(smooth=s.smooth / 2)
    return mean_overlap(s, jaccard if s.jaccard else dice, settings, x, t) * s.lambda_dice


def dice_ce(s, x, t):
    normalisers = [log(exp(a) + exp(b)) for a, b in zip(x[::2], x[1::2], strict=True)]
    total = sum(t[i] * (x[i] - normalisers[i // 2]) for i in range(len(x)))
    return dice_term(s, x, t) - total / (len(x) / 2) * s.lambda_ce


def dice_focal(s, x, t):
    def focal(x, t):
        if not isinstance(x, Term) and not isinstance(t, Term):  # it can step from a hard label
            return binary.focal(SimpleNamespace(alpha=None, gamma=s.gamma), x, t)
        p, rest = 1 / (1 + exp(-x)), 1 / (1 + exp(x))
        return -exp(log(t * rest + (1 - t) * p) * s.gamma) * (t * log(p) + (1 - t) * log(rest))

    return dice_term(s, x, t) + sum(map(focal, x, t)) / len(x) * s.lambda_focal


def case(loss, reference, variant="", **keywords):
    return with_terms(loss, reference, variant, shape=(3, 2, 2), **keywords)


CASES = [
    case(xploss.Segmentation(xploss.DiceLoss(0.25)), segmentation),
    case(
        xploss.Segmentation(xploss.TverskyLoss(0.3, 0.8), sigmoid=True),
        segmentation,
        "sigmoid",
    ),
    case(
        xploss.Segmentation(xploss.GeneralizedDiceLoss(0.25)),
        segmentation,
        "generalized",
        adjust=distinct_volumes,
    ),
    case(
        xploss.Segmentation(xploss.DiceLoss(0.25) + 0.5 * xploss.TverskyLoss()), segmentation, "sum"
    ),
    case(xploss.DiceCELoss(smooth=0.25, lambda_ce=0.5, include_background=False), dice_ce),
    case(xploss.DiceCELoss(smooth=0.5), dice_ce, "labels", labels=True, unusual=True),
    case(xploss.DiceFocalLoss(jaccard=True, smooth=0.5, gamma=1.5), dice_focal),
]
