import xploss
from tests.support.case import Case
from tests.support.textbook import exp, log


def signed(t):
    """The label −1 for a target of 0, in a form that can be differentiated there."""
    return t - 1 if abs(t) < 0.5 else t


def case(loss, of_agreement, *marks):
    """`marks` are the agreements at the kinks and branch points."""
    landmarks = tuple(lambda s, x, t, a=a: a * (2.0 * (t == 1) - 1) for a in marks)
    return Case(loss, lambda s, x, t: of_agreement(s, x * signed(t)), landmarks=landmarks)


def smooth_hinge(s, a):
    return max(0, 1 - a) ** 2 / (2 * s.gamma) if a >= 1 - s.gamma else 1 - s.gamma / 2 - a


def dwd(s, a):
    if a <= s.q / (s.q + 1):
        return 1 - a
    return exp(s.q * log(s.q) - (s.q + 1) * log(s.q + 1)) * exp(-s.q * log(a))


CASES = [
    case(xploss.SoftMarginLoss(), lambda s, a: log(1 + exp(-a)), 0),
    case(xploss.HingeLoss(), lambda s, a: max(0, 1 - a), 1),
    case(xploss.SquaredHingeLoss(), lambda s, a: max(0, 1 - a) ** 2, 1),
    case(xploss.SmoothHingeLoss(0.75), smooth_hinge, 0.25, 1),
    case(xploss.ModifiedHuberLoss(), lambda s, a: max(0, 1 - a) ** 2 if a > -1 else -4 * a, -1, 1),
    case(xploss.PerceptronLoss(), lambda s, a: max(0, -a), 0),
    case(xploss.ExponentialLoss(), lambda s, a: exp(-a)),
    case(xploss.SigmoidMarginLoss(), lambda s, a: 2 / (1 + exp(2 * a)), 0),
    case(xploss.DWDLoss(2.5), dwd, 2.5 / 3.5),
    case(xploss.WassersteinCriticLoss(), lambda s, a: -a),
]
