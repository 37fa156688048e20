"""Losses for finding and tagging the objects in a picture."""

import math
from typing import ClassVar, Literal

from xploss._loss import Components, Domain, Input, Pointwise, Rowwise, option, param
from xploss.special import Logistic, relu, times
from xploss.typing import Array, Namespace, Param, Reduction

__all__ = ["AsymmetricLoss", "BoxIoU3DLoss", "BoxIoULoss"]

_CORNERS = ("x1", "y1", "x2", "y2")
_CORNERS_IN_SPACE = ("x1", "y1", "z1", "x2", "y2", "z2")


class AsymmetricLoss(Pointwise):
    r"""A focal loss that turns down negative labels more than positive ones, and drops easy ones.

    Use it for multi-label classification with few positives in each row. It takes logits x, with
    p = σ(x). The default reduction sums each sample's labels, and averages over the samples.

    $$ \ell = -t\,(1 - p)^{\gamma_+} \log p - (1 - t)\, m^{\gamma_-} \log(1 - m), \qquad
       m = \max(p - \text{clip}, 0) $$

    Args:
        gamma_neg: How sharply γ₋ the easy negatives are scaled down.
        gamma_pos: How sharply γ₊ the easy positives are.
        clip: The probability below which a negative costs nothing.

    Examples:
        >>> xploss.AsymmetricLoss(reduction="none")([0.0, 0.0, -3.0], [1, 0, 0])
        array([0.34657359, 0.02451505, 0.        ])

    References:
        Ridnik et al. (2021), Asymmetric loss for multi-label classification.
    """

    gamma_neg: Param = param(default=4.0, ge=0)
    gamma_pos: Param = param(default=1.0, ge=0)
    clip: Param = param(default=0.05, ge=0, le=1)
    reduction: Reduction = "batchmean"

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.PROBABILITY))

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        yes, no = self._if_yes(xp, pred)[0], self._if_no(xp, pred)[0]
        return times(xp, target, yes) + times(xp, 1 - target, no)

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return target * self._if_yes(xp, pred)[1] + (1 - target) * self._if_no(xp, pred)[1]

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._if_yes(xp, pred)[0] - self._if_no(xp, pred)[0]

    def _if_yes(self, xp: Namespace, x: Array) -> tuple[Array, Array]:
        """The loss of a positive label, and its slope."""
        p = Logistic(xp, x)
        cost = xp.where(p.positive, 0.0, p.magnitude) + p.tail
        focus = xp.exp(times(xp, -self.gamma_pos, relu(xp, x) + p.tail))
        refocusing = self.gamma_pos * times(xp, p.probability, cost)
        return focus * cost, -focus * (refocusing + p.complement)

    def _if_no(self, xp: Namespace, x: Array) -> tuple[Array, Array]:
        """The loss of a negative label, and its slope."""
        p, tiny = Logistic(xp, x), float(xp.finfo(x.dtype).smallest_normal)
        miss, hit = p.probability - self.clip, p.complement + self.clip
        easy, hopeless = miss < tiny, hit < tiny
        miss, hit = xp.where(easy, 1.0, miss), xp.where(hopeless, 1.0, hit)
        cost = xp.where(hopeless, x, xp.log1p(miss / hit))
        focus = xp.where(easy, 0.0, xp.exp(self.gamma_neg * xp.log(miss)))
        refocusing = self.gamma_neg * times(xp, p.complement, cost) / miss
        rate = refocusing + xp.where(hopeless, 1.0, p.complement / hit)
        return focus * cost, focus * (p.probability * rate)


class _Extent:
    """A box beside another, along one axis."""

    def __init__(self, xp: Namespace, own: list[Array], other: list[Array], rank: int) -> None:
        self._xp, self._rank = xp, rank
        self._swapped = own[1] < own[0]
        (low, high), (start, end) = self._ordered(*own), self._ordered(*other)
        self._insets = low - start, end - high
        self.size, self.other_size = high - low, end - start
        self.overlap = relu(xp, xp.minimum(high, end) - xp.maximum(low, start))
        self.span = xp.maximum(high, end) - xp.minimum(low, start)
        self.offset = (self._insets[0] - self._insets[1]) / 2

    def _ordered(self, a: Array, b: Array) -> tuple[Array, Array]:
        xp = self._xp
        limit = float(xp.finfo(a.dtype).max) ** (1 / self._rank) / 4  # no area overflows
        a, b = (xp.where(x > limit, limit, xp.where(x < -limit, -limit, x)) for x in (a, b))
        return xp.where(b < a, b, a), xp.where(b < a, a, b)

    def slopes(self, size: Array, overlap: Array, span: Array, offset: Array) -> list[Array]:
        """The derivatives for the box's two edges, from those for these four measures."""
        xp = self._xp
        overlap = xp.where(self.overlap > 0, overlap, 0.0)
        low, high = (
            size + xp.where(x > 0, overlap, xp.where(x < 0, span, (overlap + span) / 2))
            for x in self._insets
        )
        low, high = offset / 2 - low, offset / 2 + high
        return [xp.where(self._swapped, high, low), xp.where(self._swapped, low, high)]


class BoxIoULoss(Rowwise):
    r"""One minus the intersection over the union of two boxes, plus a term that draws them near.

    Use it to regress bounding boxes. Each row is `(x1, y1, x2, y2)`: two opposite corners, in
    either order. It is finite for equal, disjoint and empty boxes.

    $$ \ell = 1 - \frac{I}{U + \epsilon} + \text{penalty} $$

    Args:
        kind: `"iou"` has no penalty, and so no gradient for disjoint boxes. `"giou"` adds the share
            of the enclosing box that neither covers. `"diou"` adds the squared distance between the
            centres, over the enclosing box's squared diagonal. `"ciou"` also adds
            v² / (1 − IoU + v), where v = (2 Δθ / π)² and θ is the angle of a box's diagonal. Its
            gradient is the true one, where torchvision holds v / (1 − IoU + v) fixed.
        eps: What is added to each denominator.
        axis: The axis of the four coordinates.

    Examples:
        >>> loss = xploss.BoxIoULoss(reduction="none")
        >>> loss([[0, 0, 2, 1], [0, 0, 1, 1]], [[0, 0, 1, 1], [3, 0, 4, 1]]).round(6)
        array([0.5, 1.5])

    References:
        Rezatofighi et al. (2019), Generalized intersection over union.
        Zheng et al. (2020), Distance-IoU loss.
    """

    kind: Literal["iou", "giou", "diou", "ciou"] = option(
        default="giou", choices=("iou", "giou", "diou", "ciou")
    )
    eps: Param = param(default=1e-7, gt=0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", components=_CORNERS),
        Input("target", components=_CORNERS),
    )

    def formula(self, xp: Namespace, pred: Components, target: Components) -> Array:
        return self._value_and_slopes(xp, list(pred), list(target))[0]

    def derivative(self, xp: Namespace, pred: Components, target: Components) -> Array:
        return self._value_and_slopes(xp, list(pred), list(target))[1]

    def derivative_target(self, xp: Namespace, pred: Components, target: Components) -> Array:
        return self.derivative(xp, target, pred)

    def _value_and_slopes(self, xp: Namespace, a: list[Array], b: list[Array]) -> Array:
        rank = len(a) // 2
        axes = [_Extent(xp, a[i::rank], b[i::rank], rank) for i in range(rank)]

        def product(measure: str, without: _Extent | None = None) -> Array:
            return math.prod(getattr(x, measure) for x in axes if x is not without)

        both = product("overlap")
        union = product("size") + product("other_size") - both + self.eps
        iou = both / union
        value = miss = 1 - iou
        by_miss, by_union, by_hull, by_distance, by_diagonal, by_angle = 1, 0, 0, 0, 0, 0
        if self.kind == "giou":
            hull = product("span") + self.eps
            value = miss + (hull - union) / hull
            by_union, by_hull = -1 / hull, union / hull / hull
        if self.kind in ("diou", "ciou"):
            diagonal = sum(x.span * x.span for x in axes) + self.eps
            share = sum(x.offset * x.offset for x in axes) / diagonal
            value, by_distance, by_diagonal = miss + share, 2 / diagonal, -2 * share / diagonal
        if self.kind == "ciou":
            x, y = axes
            across = x.size * y.other_size - y.size * x.other_size
            along = x.size * x.other_size + y.size * y.other_size
            turn = (
                2 / math.pi * xp.atan2(across, xp.where((along == 0) & (across == 0), 1.0, along))
            )
            alpha = turn * turn / (miss + turn * turn + self.eps)
            value, by_miss = value + alpha * turn * turn, 1 - alpha * alpha
            squares = x.size * x.size + y.size * y.size
            squares = xp.where(squares < float(xp.finfo(iou.dtype).smallest_normal), 1.0, squares)
            by_angle = 4 / math.pi * alpha * (2 - alpha) * turn / squares
        by_union = by_union + by_miss * iou / union
        by_both = -by_miss / union - by_union
        edges = [
            own.slopes(
                size=(by_union + sign * by_angle) * product("size", own),
                overlap=by_both * product("overlap", own),
                span=by_hull * product("span", own) + by_diagonal * own.span,
                offset=by_distance * own.offset,
            )
            for own, sign in zip(axes, (1, -1, 0), strict=False)
        ]
        return value, tuple(edge[side] for side in (0, 1) for edge in edges)


class BoxIoU3DLoss(BoxIoULoss):
    r"""`BoxIoULoss` in three dimensions.

    Use it to regress boxes in a volume, such as a CT scan, whose edges are parallel to the axes.
    Each row is `(x1, y1, z1, x2, y2, z2)`: two opposite corners, in either order.

    $$ \ell = 1 - \frac{I}{U + \epsilon} + \text{penalty} $$

    Args:
        kind: `"iou"`, `"giou"` or `"diou"`, as in `BoxIoULoss`, with volumes in place of areas.
        eps: What is added to each denominator. Make it smaller than your smallest volume, as for
            coordinates from 0 to 1.
        axis: The axis of the six coordinates.

    Examples:
        >>> float(xploss.BoxIoU3DLoss()([[0, 0, 0, 2, 2, 1]], [[0, 0, 0, 1, 1, 1]]).round(6))
        0.75

    References:
        Rezatofighi et al. (2019), Generalized intersection over union.
    """

    kind: Literal["iou", "giou", "diou"] = option(default="giou", choices=("iou", "giou", "diou"))

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", components=_CORNERS_IN_SPACE),
        Input("target", components=_CORNERS_IN_SPACE),
    )
