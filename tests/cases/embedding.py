import mpmath
import numpy as np

import xploss
from tests.support.case import Case
from tests.support.textbook import length


def cosine(x, y):
    return sum(a * b for a, b in zip(x, y, strict=True)) / (length(x) * length(y))


def cosine_embedding(s, x1, x2, t):
    return 1 - cosine(x1, x2) if t > 0.5 else max(0, cosine(x1, x2) - s.margin)


def cosine_terms(x, y, other_name):
    """The cosine's gradient is (v − cos · u) / ‖x‖, for the unit vectors u and v."""
    cos, (u, v) = cosine(x, y), ([abs(a) / length(z) for a in z] for z in (x, y))
    cos, indices = abs(cos), range(len(x))

    def entry(i, j):
        return max(u[i] * v[j], v[i] * u[j], cos * (i == j), 3 * cos * u[i] * u[j]) / length(x) ** 2

    return {
        "pred": [max(v[i], cos * u[i]) / length(x) for i in indices],
        other_name: [max(u[i], cos * v[i]) / length(y) for i in indices],
        "hessian": [[entry(i, j) for j in indices] for i in indices],
    }


def cosine_embedding_terms(s, x1, x2, t):
    return cosine_terms(x1, x2, "other") if t > 0.5 or cosine(x1, x2) > s.margin else {}


def contrastive(s, x1, x2, t):
    distance = length([a - b for a, b in zip(x1, x2, strict=True)])
    return distance**2 if t > 0.5 else max(0, s.margin - distance) ** 2


def difference(s, x, y):
    """The sizes of its components, and its norm."""
    sizes = [abs(a - b + s.eps) for a, b in zip(x, y, strict=True)]
    return sizes, mpmath.root(sum(size**s.p for size in sizes), int(s.p))


def triplet(s, anchor, positive, negative):
    far = min(difference(s, x, negative)[1] for x in [anchor, positive][: 1 + s.swap])
    return max(0, difference(s, anchor, positive)[1] - far + s.margin)


def triplet_terms(s, anchor, positive, negative):
    """Only the input that enters both distances has a derivative of two terms."""
    if not triplet(s, anchor, positive, negative):
        return {}
    near, far = difference(s, anchor, positive), difference(s, anchor, negative)
    if s.swap and (side := difference(s, positive, negative))[1] < far[1]:
        name, used = "positive", (near, side)
    else:
        name, used = "anchor", (near, far)
    indices = range(len(anchor))

    def entry(i, j, sizes, norm):
        u, v = sizes[i] / norm, sizes[j] / norm
        return (s.p - 1) / norm * (u ** (s.p - 2) if i == j else (u * v) ** (s.p - 1))

    terms = {name: [max((sizes[i] / norm) ** (s.p - 1) for sizes, norm in used) for i in indices]}
    if name == "anchor":
        terms["hessian"] = [[max(entry(i, j, *d) for d in used) for j in indices] for i in indices]
    return terms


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
        terms=lambda s, x, t: cosine_terms(x, t, "target"),
        smooth_at_zero=False,
    ),
    Case(
        xploss.CosineEmbeddingLoss(-0.25),
        cosine_embedding,
        landmarks=(lambda s, x1, x2, t: at_cosine(s.margin, x1, x2),),
        terms=cosine_embedding_terms,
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
        terms=triplet_terms,
        landmarks=(on_the_margin,),
    ),
    Case(
        xploss.TripletMarginLoss(2.5, p=3, eps=2.0**-10, swap=True),
        triplet,
        "swap",
        shape=(3, 2, 3),
        terms=triplet_terms,
        landmarks=(lambda s, anchor, positive, negative: 2 * negative - positive,),
    ),
]
