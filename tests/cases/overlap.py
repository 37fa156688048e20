import xploss
from tests.support.case import Case


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def tversky(s, p, t):
    both = dot(p, t)
    wrong = s.alpha * (sum(p) - both) + s.beta * (sum(t) - both)
    return 1 - (both + s.smooth) / (both + wrong + s.smooth)


def dice(s, p, t):
    return 1 - 2 * (dot(p, t) + s.smooth) / (sum(p) + sum(t) + 2 * s.smooth)


def jaccard(s, p, t):
    return 1 - (dot(p, t) + s.smooth) / (sum(p) + sum(t) - dot(p, t) + s.smooth)


def generalized_dice(s, p, t):
    """For two classes on the last axis."""
    classes = [(p[c::2], t[c::2]) for c in range(2)]
    volumes = [sum(t) for _, t in classes]
    least = min((v for v in volumes if v > 0), default=1)
    weights = [(least / v) ** 2 if v > 0 else 1 for v in volumes]
    both = dot(weights, [dot(p, t) for p, t in classes])
    sizes = dot(weights, [sum(p) + sum(t) for p, t in classes])
    return 1 - 2 * (both + s.smooth) / (sizes + 2 * s.smooth)


def distinct_volumes(pred, target):
    """The weights jump where a class vanishes, and have a kink where two are equally rare."""
    target = target.copy()
    target[:, 0] += target.sum(axis=1) == 0
    return pred, target * [1, 0.75]


CASES = [
    Case(xploss.TverskyLoss(0.3, 0.8, 0.5, axis=(1, 3)), tversky, shape=(3, 2, 2, 2), typical=True),
    Case(xploss.DiceLoss(), dice, shape=(3, 4)),
    Case(xploss.JaccardLoss(smooth=1e-3, axis=-1), jaccard),
    Case(
        xploss.GeneralizedDiceLoss(0.25), generalized_dice, shape=(3, 2, 2), adjust=distinct_volumes
    ),
]
