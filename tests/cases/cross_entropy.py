import xploss
from tests.support.case import Case
from tests.support.textbook import log_softmax

CLASS_WEIGHT = [0.5, 2.0, 1.25, 3.0]


def cross_entropy(s, logits, target):
    count = len(logits)
    smoothed = [(1 - s.label_smoothing) * t + s.label_smoothing / count for t in target]
    terms = zip(s.class_weight or [1] * count, smoothed, log_softmax(logits), strict=True)
    return -sum(weight * t * log_p for weight, t, log_p in terms)


CASES = [
    Case(xploss.CrossEntropyLoss(), cross_entropy, "labels", labels=True, typical=True),
    Case(xploss.CrossEntropyLoss(axis=1), cross_entropy, "dense-axis-1", typical=True),
    Case(
        xploss.CrossEntropyLoss(CLASS_WEIGHT, 0.125), cross_entropy, "weighted-labels", labels=True
    ),
    Case(xploss.CrossEntropyLoss(CLASS_WEIGHT, 0.125), cross_entropy, "weighted-dense"),
]
