import numpy as np

import xploss
from tests.cases.margin import signed
from tests.support.case import Case
from tests.support.textbook import exp, log


def margin_ranking(s, x1, x2, t):
    return max(0, s.margin - signed(t) * (x1 - x2))


def listwise_softmax(s, scores, relevance):
    # Differences of scores, or a huge score would swallow the logarithm beside it.
    top = max(scores)
    shifted = [x - top for x in scores]
    normaliser = log(sum(exp(x) for x in shifted))
    return sum(y * (normaliser - x) for x, y in zip(shifted, relevance, strict=True))


CASES = [
    Case(
        xploss.MarginRankingLoss(0.75),
        margin_ranking,
        landmarks=(lambda s, x1, x2, t: x2 + np.where(t == 1, s.margin, -s.margin),),
    ),
    Case(xploss.ListwiseSoftmaxLoss(), listwise_softmax, landmarks=(lambda s, x, y: np.log(y),)),
]
