import xploss
from tests.support.case import Case
from tests.support.terms import exp, log, tanh, with_terms
from tests.support.textbook import log_softmax

CLASS_WEIGHT = [0.5, 2.0, 1.25, 3.0]


def cross_entropy(s, logits, target):
    count = len(logits)
    smoothed = [(1 - s.label_smoothing) * t + s.label_smoothing / count for t in target]
    terms = zip(s.class_weight or [1] * count, smoothed, log_softmax(logits), strict=True)
    return -sum(weight * t * log_p for weight, t, log_p in terms)


def stabilised(s, logits, target):
    logits = [tanh(x / s.softcap) * s.softcap for x in logits] if s.softcap else logits
    weights, normaliser = s.class_weight or [1] * len(logits), log(sum(map(exp, logits)))
    smoothed = [t * (1 - s.label_smoothing) + s.label_smoothing / len(logits) for t in target]
    rows = list(zip(logits, target, smoothed, weights, strict=True))
    mass = sum(t * w for _, t, _, w in rows)
    return sum((normaliser - x) * t * w for x, _, t, w in rows) + mass * normaliser**2 * s.z_loss


CASES = [
    Case(xploss.CrossEntropyLoss(), cross_entropy, "labels", labels=True, typical=True),
    Case(xploss.CrossEntropyLoss(axis=1), cross_entropy, "dense-axis-1", typical=True),
    Case(
        xploss.CrossEntropyLoss(CLASS_WEIGHT, 0.125), cross_entropy, "weighted-labels", labels=True
    ),
    Case(xploss.CrossEntropyLoss(CLASS_WEIGHT, 0.125), cross_entropy, "weighted-dense"),
    with_terms(xploss.CrossEntropyLoss(z_loss=0.125), stabilised, "z-loss", labels=True),
    with_terms(xploss.CrossEntropyLoss(softcap=3.0), stabilised, "softcap", labels=True),
    with_terms(
        xploss.CrossEntropyLoss(CLASS_WEIGHT, 0.125, z_loss=0.25, softcap=5.0), stabilised, "all"
    ),
]
