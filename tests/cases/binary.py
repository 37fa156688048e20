import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log


def logistic(s, x, t):
    t = (1 - s.label_smoothing) * t + s.label_smoothing / 2
    weight = 1 if s.pos_weight is None else s.pos_weight
    return weight * t * log(1 + exp(-x)) + (1 - t) * log(1 + exp(x))


CASES = [
    Case(xploss.BCEWithLogitsLoss(), logistic),
    Case(xploss.BCEWithLogitsLoss([0.5, 1, 2, 7], label_smoothing=0.125), logistic, "weighted"),
]
