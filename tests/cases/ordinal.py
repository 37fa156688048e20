import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log


def conditional(_, logits, answers):
    pairs = zip(logits, answers, strict=True)
    return sum(log(1 + exp(-x if answer == 1 else x)) for x, answer in pairs if answer >= 0)


CASES = [Case(xploss.OrdinalLoss(), conditional, labels=True)]
