import xploss
from tests.support.case import Case


def summed_squares(_, pred, target):
    return sum((p - t) ** 2 for p, t in zip(pred, target, strict=True))


CASES = [
    Case(xploss.MSELoss(), lambda _, p, t: (p - t) ** 2, typical=True),
    Case(xploss.SumSquaredErrorLoss(), summed_squares, typical=True),
    Case(xploss.HalfSumSquaredErrorLoss(), lambda *args: summed_squares(*args) / 2),
]
