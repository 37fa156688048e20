"""Losses of the distances and angles between vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

from xploss._loss.fields import option, param
from xploss._loss.shapes import Pointwise, Rowwise
from xploss._plan.declarations import Input
from xploss._plan.domains import BINARY_LABEL
from xploss.special import Direction, relu, row_sum
from xploss.typing import Array, Namespace, Param

__all__ = [
    "ContrastiveLoss",
    "CosineEmbeddingLoss",
    "CosineLoss",
    "HingeEmbeddingLoss",
    "TripletMarginLoss",
]


class _Angle:
    """The cosine between the rows of `x` and `y`, and its derivatives for `x`.

    All of them are 0 if either row is.
    """

    def __init__(self, xp: Namespace, x: Array, y: Array) -> None:
        self._xp = xp
        self._own, other = Direction(xp, x), Direction(xp, y)
        self.cosine = row_sum(xp, self._own.unit * other.unit)
        self._across = self._own.across(other.unit)
        zero = self._own.length == 0
        self._inverse = xp.where(zero, 0.0, 1 / xp.where(zero, 1.0, self._own.length))

    @property
    def distance(self) -> Array:
        """1 − cos, which at a small angle is sin² / (1 + cos) so that it does not cancel."""
        xp, small = self._xp, self.cosine > 0.5
        sine_squared = row_sum(xp, self._across * self._across)
        return xp.where(
            small, sine_squared / xp.where(small, 1 + self.cosine, 1.0), 1 - self.cosine
        )

    @property
    def gradient(self) -> Array:
        return self._across * self._inverse

    @property
    def hessian_diagonal(self) -> Array:
        own = self._own
        bend = 2 * own.unit * self.gradient + self.cosine * self._inverse * own.complement
        return -bend * self._inverse

    def hessian_product(self, vector: Array) -> Array:
        xp, own, gradient = self._xp, self._own, self.gradient
        turn = own.unit * row_sum(xp, gradient * vector) + gradient * row_sum(xp, own.unit * vector)
        return -(turn + self.cosine * self._inverse * own.across(vector)) * self._inverse


class CosineLoss(Rowwise):
    r"""One minus the cosine of the angle between the prediction and the target.

    Use it where only a vector's direction matters. It is the same at every length, however small.
    If either vector is zero, the value is 1 and the gradient 0.

    $$ \ell = 1 - \frac{x \cdot t}{\|x\|\,\|t\|} $$

    Args:
        axis: The axis along each vector.

    Examples:
        >>> xploss.CosineLoss(reduction="none")([[2.0, 0.0], [0.0, 2.0], [-2.0, 0.0]], [[1, 0]] * 3)
        array([0., 1., 2.])

    References:
        Barz and Denzler (2020), Deep learning on small datasets without pre-training using cosine
        loss.
    """

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _Angle(xp, pred, target).distance

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return -_Angle(xp, pred, target).gradient

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return -_Angle(xp, pred, target).hessian_diagonal

    def hessian_product(self, xp: Namespace, pred: Array, target: Array, vector: Array) -> Array:
        return -_Angle(xp, pred, target).hessian_product(vector)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self.derivative(xp, target, pred)


class _Siamese(Rowwise):
    """A loss that is symmetric in two vectors, and whose label only picks one of two formulas."""

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("other", predicted=True),
        Input("target", BINARY_LABEL, per_row=True),
    )

    def derivative_target(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return xp.zeros_like(target)


class CosineEmbeddingLoss(_Siamese):
    r"""Turns similar vectors towards each other, and dissimilar ones apart.

    Use it to learn embeddings that are compared by their cosine. Its inputs are the vectors `pred`
    and `other`, and a `target` y for each pair: 1 if they are similar, and −1 or 0 if not. If
    either vector is zero, the cosine and the gradient are 0.

    $$ \ell = \begin{cases} 1 - \cos(x_1, x_2) & y = 1 \\
       \max(0, \cos(x_1, x_2) - m) & \text{otherwise} \end{cases} $$

    Args:
        margin: The cosine m below which a dissimilar pair costs nothing.
        axis: The axis along each vector.

    Examples:
        >>> xploss.CosineEmbeddingLoss(reduction="none")([[3.0, 4.0]] * 2, [[1, 0]] * 2, [1, -1])
        array([0.4, 0.6])

    References:
        Bromley et al. (1993), Signature verification using a "Siamese" time delay neural network.
    """

    margin: Param = param(default=0.0)

    def formula(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        angle = _Angle(xp, pred, other)
        return xp.where(target == 1, angle.distance, relu(xp, angle.cosine - self.margin))

    def derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        angle = _Angle(xp, pred, other)
        return self._chain(xp, angle, target, angle.gradient)

    def second_derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        angle = _Angle(xp, pred, other)
        return self._chain(xp, angle, target, angle.hessian_diagonal)

    def hessian_product(
        self, xp: Namespace, pred: Array, other: Array, target: Array, vector: Array
    ) -> Array:
        angle = _Angle(xp, pred, other)
        return self._chain(xp, angle, target, angle.hessian_product(vector))

    def derivative_other(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return self._chain(xp, _Angle(xp, pred, other), target, _Angle(xp, other, pred).gradient)

    def _chain(self, xp: Namespace, angle: _Angle, target: Array, x: Array) -> Array:
        """A derivative of the loss, from the same derivative `x` of the cosine."""
        return xp.where(target == 1, -x, xp.where(angle.cosine <= self.margin, 0.0, x))


class ContrastiveLoss(_Siamese):
    r"""Pulls similar vectors together, and pushes dissimilar ones a margin apart.

    Use it to train a Siamese network on pairs. Its inputs are the vectors `pred` and `other`, and
    a `target` y for each pair: 1 if they are similar, and 0 or −1 if not. At equal vectors the
    gradient is 0. The paper's loss is half of this one, and its labels are the other way round.

    $$ \ell = \begin{cases} \|x_1 - x_2\|^2 & y = 1 \\
       \max(0, m - \|x_1 - x_2\|)^2 & \text{otherwise} \end{cases} $$

    Args:
        margin: The distance m beyond which a dissimilar pair costs nothing.
        axis: The axis along each vector.

    Examples:
        >>> xploss.ContrastiveLoss(7.0, reduction="none")([[3.0, 4.0]] * 2, [[0, 0]] * 2, [1, 0])
        array([25.,  4.])

    References:
        Hadsell, Chopra and LeCun (2006), Dimensionality reduction by learning an invariant mapping.
    """

    margin: Param = param(default=1.0, ge=0)

    def formula(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        distance = Direction(xp, pred - other).length
        return xp.where(target == 1, distance, relu(xp, self.margin - distance)) ** 2

    def derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        direction = Direction(xp, pred - other)
        shortfall = relu(xp, self.margin - direction.length)
        push = xp.where(shortfall == 0, 0.0, direction.scaled(-2 * shortfall))
        return xp.where(target == 1, 2 * (pred - other), push)

    def second_derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        direction = Direction(xp, pred - other)
        push = self._push_curvature(xp, direction.length, direction.unit**2, direction.complement)
        return 2 * xp.where(target == 1, 1.0, push)

    def hessian_product(
        self, xp: Namespace, pred: Array, other: Array, target: Array, vector: Array
    ) -> Array:
        direction = Direction(xp, pred - other)
        along, across = direction.along(vector), direction.across(vector)
        push = self._push_curvature(xp, direction.length, along, across)
        return 2 * xp.where(target == 1, vector, push)

    def derivative_other(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return -self.derivative(xp, pred, other, target)

    def _push_curvature(self, xp: Namespace, distance: Array, along: Array, across: Array) -> Array:
        """Half a dissimilar pair's Hessian, from its parts along and across their difference."""
        curved = (distance > 0) & (distance < self.margin)
        turning = (self.margin - distance) * (across / xp.where(curved, distance, 1.0))
        return xp.where(curved, along - turning, 0.0)


class HingeEmbeddingLoss(Pointwise):
    r"""Shrinks the distance of a similar pair, and raises that of a dissimilar one to a margin.

    Use it on distances x that you have computed yourself. The target y is 1 for a similar pair, and
    −1 or 0 for a dissimilar one.

    $$ \ell = \begin{cases} x & y = 1 \\ \max(0, m - x) & \text{otherwise} \end{cases} $$

    Args:
        margin: The distance m beyond which a dissimilar pair costs nothing.

    Examples:
        >>> xploss.HingeEmbeddingLoss(reduction="none")([0.25, 0.25, 3.0], [1, -1, -1])
        array([0.25, 0.75, 0.  ])

    References:
        Mobahi, Collobert and Weston (2009), Deep learning from temporal coherence in video.
    """

    margin: Param = param(default=1.0)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", BINARY_LABEL))

    unboostable: ClassVar[str] = "it needs distances, and has no lower bound for other scores"

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.where(target == 1, pred, relu(xp, self.margin - pred))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.where(target == 1, 1.0, -xp.sign(relu(xp, self.margin - pred)))

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.zeros_like(pred)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.zeros_like(target)


@dataclass(frozen=True)
class _Pair:
    """One quantity at two points, and its `gap`, first − second.

    Each operation finds the new gap from the old ones, so it keeps its digits however close the
    points are. See Rall and Reps (2001), Algorithmic differencing.
    """

    xp: Namespace
    first: Array
    second: Array
    gap: Array

    @staticmethod
    def of(xp: Namespace, first: Array, second: Array) -> "_Pair":
        return _Pair(xp, first, second, first - second)

    def map(self, linear: Callable[[Array], Array]) -> "_Pair":
        return _Pair(self.xp, linear(self.first), linear(self.second), linear(self.gap))

    def sum(self) -> "_Pair":
        return self.map(lambda x: row_sum(self.xp, x))

    def __add__(self, other: "_Pair") -> "_Pair":
        first, second = self.first + other.first, self.second + other.second
        return _Pair(self.xp, first, second, self.gap + other.gap)

    def __sub__(self, other: "_Pair") -> "_Pair":
        return self + other.map(lambda x: -x)

    def __mul__(self, other: "_Pair") -> "_Pair":
        gap = self.gap * other.first + self.second * other.gap
        return _Pair(self.xp, self.first * other.first, self.second * other.second, gap)

    def sign(self) -> "_Pair":
        return _Pair.of(self.xp, self.xp.sign(self.first), self.xp.sign(self.second))

    def __abs__(self) -> "_Pair":
        xp, sign = self.xp, self.sign()
        first, second = xp.abs(self.first), xp.abs(self.second)
        gap = xp.where(sign.gap == 0, sign.first * self.gap, first - second)
        return _Pair(xp, first, second, gap)

    def __pow__(self, exponent: float) -> "_Pair":
        """For a base of at least 0. Every power of 0 is taken to be 0."""
        xp = self.xp
        if exponent in (1, 2, 3):
            return self if exponent == 1 else self ** (exponent - 1) * self
        if exponent == -0.5:
            return (self**0.5) ** -1
        first, second = (
            xp.where(x == 0, 0.0, xp.where(x == 0, 1.0, x) ** exponent)
            for x in (self.first, self.second)
        )
        near = xp.abs(self.gap) < self.second / 4
        step = xp.where(near, self.gap, 0.0)
        if exponent == -1:
            gap = -step * first * second
        elif exponent == 0.5:
            gap = step / xp.where(near, first + second, 1.0)
        else:
            gap = second * xp.expm1(exponent * xp.log1p(step / xp.where(near, self.second, 1.0)))
        return _Pair(xp, first, second, xp.where(near, gap, first - second))


class _Norms:
    """The p-norms of the rows of a pair of vectors, with their derivatives.

    Two distances from one far point nearly cancel, and so do their derivatives. Where the vectors
    are close, the gaps are carried through from theirs. Elsewhere they are plain differences.
    """

    def __init__(self, vectors: _Pair, p: float) -> None:
        self._xp = xp = vectors.xp
        self._vectors, self._p = vectors, p
        self._sizes = xp.abs(vectors.first), xp.abs(vectors.second)
        self._peaks = self._extreme(self._sizes[0]), self._extreme(self._sizes[1])
        self._close = xp.max(xp.abs(vectors.gap), axis=-1, keepdims=True) < self._peaks[1] / 2

    def _extreme(self, x: Array) -> Array:
        return (self._xp.min if self._p < 0 else self._xp.max)(x, axis=-1, keepdims=True)

    def _settled(self, pair: _Pair) -> _Pair:
        gap = self._xp.where(self._close, pair.gap, pair.first - pair.second)
        return _Pair(self._xp, pair.first, pair.second, gap)


class _FlatNorms(_Norms):
    """For p of 0, 1 or ±∞, where a norm has no curvature."""

    def value(self) -> _Pair:
        if self._p == 0:
            return abs(self._vectors.sign()).sum()
        size = abs(self._vectors)
        if self._p == 1:
            return self._settled(size.sum())
        gap = self._extreme(size.gap + (size.second - self._peaks[1]))
        return self._settled(_Pair(self._xp, *self._peaks, gap))

    def gradient(self) -> _Pair:
        xp, sign = self._xp, self._vectors.sign()
        if self._p in (0, 1):
            return sign if self._p == 1 else sign.map(xp.zeros_like)
        tops = (
            xp.astype(size == peak, size.dtype)
            for size, peak in zip(self._sizes, self._peaks, strict=True)
        )
        return sign * _Pair.of(xp, *(top / row_sum(xp, top) for top in tops))

    def hessian(self, vector: Array | None) -> _Pair:
        return self._vectors.map(self._xp.zeros_like)


class _CurvedNorms(_Norms):
    """For any other p. Each row is divided by its peak, which keeps the powers in range."""

    def __init__(self, vectors: _Pair, p: float) -> None:
        super().__init__(vectors, p)
        xp, close, (first, second) = self._xp, self._close, self._peaks
        top = self._sizes[1] == second
        self._tops = (close & top) | (~close & (self._sizes[0] == first)), top

        # Close vectors share one scale. Its reciprocal must be a normal number.
        tiny = float(xp.finfo(first.dtype).smallest_normal)
        first, second = (
            xp.where(peak < tiny, 0.0, xp.where(peak > 1 / tiny, 1 / tiny, peak))
            for peak in (xp.where(close, second, first), second)
        )
        self._scale = _Pair(xp, first, second, xp.zeros_like(second))
        self._inverse = inverse = self._scale**-1
        self._ratio = ratio = _Pair(
            xp,
            vectors.first * inverse.first,
            vectors.second * inverse.second,
            vectors.gap * xp.where(close, inverse.second, 0.0),
        )
        # At p = 2, abs would put a false kink at each zero.
        self._slope = ratio if p == 2 else ratio.sign() * abs(ratio) ** (p - 1)
        self._power = ratio * ratio if p == 2 else abs(ratio) ** p
        self._head, self._tail = (part.sum() for part in self._split(self._power))
        self._total = self._head + self._tail

    def _split(self, x: _Pair) -> tuple[_Pair, _Pair]:
        """`x` at the peaks, and `x` at the other elements, which the peaks may dwarf."""
        xp, (first, second) = self._xp, self._tops
        parts = (first, x.first), (second, x.second), (second, x.gap)
        head = _Pair(xp, *(xp.where(top, part, 0.0) for top, part in parts))
        return head, _Pair(xp, *(xp.where(top, 0.0, part) for top, part in parts))

    def _sum_of_others(self, x: _Pair) -> _Pair:
        head, tail = self._split(x)
        return (head.sum() - head) + (tail.sum() - tail)

    def value(self) -> _Pair:
        return self._settled(self._total ** (1 / self._p) * self._scale)

    def gradient(self) -> _Pair:
        xp, exponent = self._xp, 1 / self._p - 1
        pair = self._settled(self._slope * self._total**exponent)
        # At a lone peak of both vectors the gradients are near ±1, and only the tails differ.
        rest = self._settled(self._tail * self._head**-1)
        at_peak = _Pair(xp, 1 + rest.first, 1 + rest.second, rest.gap) ** exponent
        lone = self._tops[0] & self._tops[1] & (self._head.first + self._head.second < 2.5)
        lone = lone & (self._ratio.first * self._ratio.second > 0)
        gap = xp.where(lone, xp.where(self._ratio.second < 0, -at_peak.gap, at_peak.gap), pair.gap)
        return _Pair(xp, pair.first, pair.second, gap)

    def hessian(self, vector: Array | None) -> _Pair:
        """Its product with `vector`, or its diagonal if that is None."""
        p = self._p
        bend = self._sum_of_others(self._power)
        if p != 2:
            bend = bend * abs(self._ratio) ** (p - 2)
        if vector is not None:
            others = self._sum_of_others(self._slope.map(lambda x: x * vector))
            bend = bend.map(lambda x: x * vector) - self._slope * others
        factor = (self._total ** (1 / p - 2)).map(lambda x: (p - 1) * x)
        return self._settled(bend * factor * self._inverse)


def _norm_order(value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError("must be a number")
    if math.isnan(value):
        raise ValueError("must be in [-inf, inf]")
    return float(value)


class TripletMarginLoss(Rowwise):
    r"""Asks an anchor to be nearer to a positive example than to a negative one, by a margin.

    Use it to learn embeddings from relative similarity. Its inputs are the vectors `anchor`,
    `positive` and `negative`.

    $$ \ell = \max(0, d(a, x^+) - d(a, x^-) + m), \qquad d(x, y) = \|x - y + \varepsilon\|_p $$

    Args:
        margin: The lead m beyond which a triplet costs nothing.
        p: The order of the norm, which may be infinite. It is an option, so it has no gradient.
        eps: The ε that torch adds to each component of a difference. It may be 0: the gradient of
            a distance of 0 is 0.
        swap: Whether the negative's distance is from the nearer of the anchor and the positive.
            At a tie, each takes half the gradient.
        axis: The axis along each vector.

    Examples:
        >>> xploss.TripletMarginLoss(eps=0)([[0.0, 0.0]], [[3.0, 4.0]], [[0.0, 2.0]])
        np.float64(4.0)

    References:
        Balntas, Riba, Ponsa and Mikolajczyk (2016), Learning local feature descriptors with
        triplets and shallow convolutional neural networks.
    """

    margin: Param = param(default=1.0, gt=0)
    p: float = option(default=2.0, convert=_norm_order)
    eps: Param = param(default=1e-6)
    swap: bool = option(default=False)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("anchor"),
        Input("positive", predicted=True),
        Input("negative", predicted=True),
    )

    def formula(self, xp: Namespace, anchor: Array, positive: Array, negative: Array) -> Array:
        return relu(xp, _Triplet(self, xp, anchor, positive, negative).shortfall)

    def derivative(self, xp: Namespace, anchor: Array, positive: Array, negative: Array) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        return triplet.for_anchor(triplet.from_anchor.gradient())

    def second_derivative(
        self, xp: Namespace, anchor: Array, positive: Array, negative: Array
    ) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        return triplet.for_anchor(triplet.from_anchor.hessian(None))

    def hessian_product(
        self, xp: Namespace, anchor: Array, positive: Array, negative: Array, vector: Array
    ) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        return triplet.for_anchor(triplet.from_anchor.hessian(vector))

    def derivative_positive(
        self, xp: Namespace, anchor: Array, positive: Array, negative: Array
    ) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        pull = -triplet.from_anchor.gradient().first
        return triplet.chain(pull, lambda: triplet.from_positive.gradient().gap)

    def derivative_negative(
        self, xp: Namespace, anchor: Array, positive: Array, negative: Array
    ) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        push = triplet.from_anchor.gradient().second
        return triplet.chain(push, lambda: triplet.to_negative.gradient().second)


class _Triplet:
    """The distances within a triplet, and which of them its loss depends on."""

    def __init__(
        self,
        loss: TripletMarginLoss,
        xp: Namespace,
        anchor: Array,
        positive: Array,
        negative: Array,
    ) -> None:
        self._xp, self._swap = xp, loss.swap
        norms = _FlatNorms if loss.p in (0, 1, math.inf, -math.inf) else _CurvedNorms
        near, far = anchor - positive + loss.eps, anchor - negative + loss.eps
        self.from_anchor = norms(_Pair(xp, near, far, negative - positive), loss.p)
        self.shortfall = self.from_anchor.value().gap + loss.margin
        if loss.swap:
            side = positive - negative + loss.eps
            self.to_negative = norms(_Pair(xp, far, side, anchor - positive), loss.p)
            self.from_positive = norms(
                _Pair(xp, -near, side, negative - anchor - 2 * loss.eps), loss.p
            )
            self._saving = self.to_negative.value().gap
            self.shortfall = self.shortfall + xp.where(self._saving > 0, self._saving, 0.0)

    def chain(self, plain: Array, swapped: Callable[[], Array]) -> Array:
        """A derivative of the loss, from that of the shortfall without and with the swap."""
        xp, result = self._xp, plain
        if self._swap:
            other = swapped()
            result = xp.where(self._saving > 0, other, plain)
            result = xp.where(self._saving == 0, (plain + other) / 2, result)
        return xp.where(self.shortfall <= 0, 0.0, result)

    def for_anchor(self, derivatives: _Pair) -> Array:
        return self.chain(derivatives.gap, lambda: derivatives.first)
