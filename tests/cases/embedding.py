import mpmath
import numpy as np

import xploss
from tests.support.case import Case
from tests.support.textbook import length


def cosine(x, y):
    return sum(a * b for a, b in zip(x, y, strict=True)) / (length(x) * length(y))


def cosine_embedding(s, x1, x2, t):
    return 1 - cosine(x1, x2) if t > 0.5 else max(0, cosine(x1, x2) - s.margin)


def contrastive(s, x1, x2, t):
    distance = length([a - b for a, b in zip(x1, x2, strict=True)])
    return distance**2 if t > 0.5 else max(0, s.margin - distance) ** 2


def triplet(s, anchor, positive, negative):
    def distance(x, y):
        gaps = [a - b + s.eps for a, b in zip(x, y, strict=True)]
        return mpmath.root(sum(abs(gap) ** s.p for gap in gaps), int(s.p))

    far = distance(anchor, negative)
    far = min(far, distance(positive, negative)) if s.swap else far
    return max(0, distance(anchor, positive) - far + s.margin)


def unit(x):
    x = x / np.abs(x).max(axis=-1, keepdims=True)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def at_cosine(cosine, x, y):
    """The unit vector in the plane of `x` and `y` that has this cosine with `y`."""
    x, y = unit(x.astype(float)), unit(y.astype(float))
    across = unit(x - y * (x * y).sum(axis=-1, keepdims=True))
    return cosine * y + np.sqrt(1 - cosine**2) * across


def on_the_margin(s, anchor, positive, negative):
    """The anchor between the other two for which the hinge is at its corner."""
    step = (negative - positive).astype(float)
    distance = np.linalg.norm(step, ord=s.p, axis=-1, keepdims=True)
    return positive + step * (1 - s.margin / distance) / 2


CASES = [
    Case(
        xploss.CosineLoss(),
        lambda s, x, t: 1 - cosine(x, t),
        landmarks=(lambda s, x, t: -3 * t, lambda s, x, t: at_cosine(0.5, x, t)),
        smooth_at_zero=False,
    ),
    Case(
        xploss.CosineEmbeddingLoss(-0.25),
        cosine_embedding,
        landmarks=(lambda s, x1, x2, t: at_cosine(s.margin, x1, x2),),
        smooth_at_zero=False,
    ),
    Case(
        xploss.ContrastiveLoss(4.5),
        contrastive,
        landmarks=(lambda s, x1, x2, t: x2 + s.margin * unit(x1),),
    ),
    Case(
        xploss.HingeEmbeddingLoss(0.75),
        lambda s, x, t: x if t > 0.5 else max(0, s.margin - x),
        landmarks=(lambda s, x, t: s.margin + 0 * x,),
    ),
    Case(
        xploss.TripletMarginLoss(1.5, eps=2.0**-20),
        triplet,
        shape=(3, 2, 3),
        landmarks=(on_the_margin,),
    ),
    Case(
        xploss.TripletMarginLoss(2.5, p=3, eps=2.0**-10, swap=True),
        triplet,
        "swap",
        shape=(3, 2, 3),
        landmarks=(lambda s, anchor, positive, negative: 2 * negative - positive,),
    ),
]
