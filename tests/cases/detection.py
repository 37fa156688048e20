import math

import numpy as np
from mpmath import mp

import xploss
from tests.support.terms import atan, exp, log, with_terms


def asymmetric(s, x, t):
    p, rest = 1 / (1 + exp(-x)), 1 / (1 + exp(x))
    value = -t * exp(log(rest) * s.gamma_pos) * log(p)
    if p > s.clip:
        value -= (1 - t) * exp(log(p - s.clip) * s.gamma_neg) * log(rest + s.clip)
    return value


def box_iou(s, a, b):
    a, b = ([sorted(box[i :: len(a) // 2]) for i in range(len(a) // 2)] for box in (a, b))
    sizes = [[high - low for low, high in box] for box in (a, b)]
    axes = list(zip(a, b, strict=True))
    inner = [max(min(p[1], q[1]) - max(p[0], q[0]), 0) for p, q in axes]
    outer = [max(p[1], q[1]) - min(p[0], q[0]) for p, q in axes]
    both, hull = math.prod(inner), math.prod(outer)
    union = math.prod(sizes[0]) + math.prod(sizes[1]) - both
    value = miss = 1 - both / (union + s.eps)
    if s.kind == "giou":
        value += (hull - union) / (hull + s.eps)
    if s.kind in ("diou", "ciou"):
        distance = sum(((sum(p) - sum(q)) / 2) ** 2 for p, q in axes)
        value += distance / (sum(x**2 for x in outer) + s.eps)
    if s.kind == "ciou":
        (w, h), (w_b, h_b) = sizes
        v = (atan(w / h) - atan(w_b / h_b)) ** 2 * (4 / mp.pi**2)
        value += v * v / (miss + v + s.eps)
    return value


def in_a_picture(*boxes):
    """Coordinates from 2⁻²⁰ to 2²⁰, so that powers of areas are in range."""
    parts = map(np.frexp, boxes)
    return [np.ldexp(digits, np.fmod(exponent, 20)) for digits, exponent in parts]


def in_a_volume(*boxes):
    return [np.ldexp(digits, np.fmod(exponent, 12)) for digits, exponent in map(np.frexp, boxes)]


CASES = [
    with_terms(
        xploss.AsymmetricLoss(3.0, 1.5, 0.125), asymmetric, landmarks=(lambda s, x, t: -np.log(7),)
    ),
    with_terms(xploss.AsymmetricLoss(2.0, 0.0, 0.0), asymmetric, "unclipped"),
    *(
        with_terms(xploss.BoxIoULoss(kind), box_iou, kind, adjust=in_a_picture)
        for kind in ("giou", "iou", "diou", "ciou")
    ),
    *(
        with_terms(xploss.BoxIoU3DLoss(kind), box_iou, kind, shape=(3, 2, 6), adjust=in_a_volume)
        for kind in ("giou", "diou")
    ),
]
