"""Losses of the distances and angles between vectors."""

import math
from numbers import Real
from typing import Any, ClassVar

from xploss._loss import Domain, Input, Pointwise, Rowwise, option, param
from xploss.losses._norms import norm_of
from xploss.special import Direction, relu, row_sum, times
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
        self._own, self._other = Direction(xp, x), Direction(xp, y)
        self.cosine = self._own.cosine(self._other)

    @property
    def distance(self) -> Array:
        """1 − cos, which at a small angle is half the square of the chord, and does not cancel."""
        xp, unit = self._xp, self._own.unit
        # In a large component, the rounding of the lengths alone could outweigh a tiny angle.
        chord, rounding = self._other.unit - unit, 4 * float(xp.finfo(unit.dtype).eps) * unit
        square = row_sum(xp, xp.clip(chord * chord - rounding * rounding, min=0.0))
        return xp.where(self.cosine > 0.5, square / 2, 1 - self.cosine)

    def gradient(self, slope: Array) -> Array:
        """Of a function of the cosine that has this slope."""
        rate = slope * self._own.inverse
        if not isinstance(slope, int):
            # At a tiny row the inverse's own derivative overflows, which 0 would turn into NaN.
            rate = self._xp.where(slope == 0, 0.0, rate)
        return (self._other.unit - self.cosine * self._own.unit) * rate

    def hessian(self, slope: Array, vector: Array | None = None) -> Array:
        """Its diagonal, or its product. The terms are summed before the last 1 / ‖x‖ enters."""
        xp, own, gradient = self._xp, self._own, self.gradient(1)
        turn, across = 2 * own.unit * gradient, own.complement
        if vector is not None:
            turn = own.unit * row_sum(xp, gradient * vector) + gradient * row_sum(
                xp, own.unit * vector
            )
            across = own.across(vector)
        return (turn + self.cosine * own.inverse * across) * (-slope * own.inverse)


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

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred", padding=0), Input("target", padding=0))

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _Angle(xp, pred, target).distance

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _Angle(xp, pred, target).gradient(-1)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _Angle(xp, pred, target).hessian(-1)

    def hessian_product(self, xp: Namespace, pred: Array, target: Array, vector: Array) -> Array:
        return _Angle(xp, pred, target).hessian(-1, vector)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self.derivative(xp, target, pred)


_PAIRS = (
    Input("pred", padding=0),
    Input("other", predicted=True, padding=0),
    Input("target", Domain.BINARY_LABEL, per_row=True),
)


class CosineEmbeddingLoss(Rowwise):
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

    inputs: ClassVar[tuple[Input, ...]] = _PAIRS

    def formula(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        angle = _Angle(xp, pred, other)
        return xp.where(target == 1, angle.distance, relu(xp, angle.cosine - self.margin))

    def derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        angle = _Angle(xp, pred, other)
        return angle.gradient(self._slope(xp, angle, target))

    def second_derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return self.hessian_product(xp, pred, other, target, None)

    def hessian_product(
        self, xp: Namespace, pred: Array, other: Array, target: Array, vector: Array
    ) -> Array:
        angle = _Angle(xp, pred, other)
        return angle.hessian(self._slope(xp, angle, target), vector)

    def derivative_other(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return self.derivative(xp, other, pred, target)

    def _slope(self, xp: Namespace, angle: _Angle, target: Array) -> Array:
        """The derivative for the cosine."""
        return xp.where(target == 1, -1.0, xp.astype(angle.cosine > self.margin, target.dtype))


class ContrastiveLoss(Rowwise):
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

    inputs: ClassVar[tuple[Input, ...]] = _PAIRS

    def formula(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        distance = Direction(xp, pred - other).length
        return xp.where(target == 1, distance, relu(xp, self.margin - distance)) ** 2

    def derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        direction = Direction(xp, pred - other)
        push = direction.scaled(-2 * relu(xp, self.margin - direction.length))
        return xp.where(target == 1, 2 * (pred - other), push)

    def derivative_other(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return -self.derivative(xp, pred, other, target)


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

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.BINARY_LABEL))

    unboostable: ClassVar[str] = "it needs distances, and has no lower bound for other scores"

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.where(target == 1, pred, relu(xp, self.margin - pred))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.where(target == 1, 1.0, -xp.sign(relu(xp, self.margin - pred)))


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
        return triplet.near - triplet.far

    def derivative_positive(
        self, xp: Namespace, anchor: Array, positive: Array, negative: Array
    ) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        return -(triplet.near + triplet.side) if self.swap else -triplet.near

    def derivative_negative(
        self, xp: Namespace, anchor: Array, positive: Array, negative: Array
    ) -> Array:
        triplet = _Triplet(self, xp, anchor, positive, negative)
        return triplet.far + triplet.side if self.swap else triplet.far


class _Triplet:
    """By how much a triplet misses its margin, and the gradient of each distance that counts.

    Those are `near` for anchor − positive, `far` for anchor − negative, and with a swap `side` for
    positive − negative.
    """

    def __init__(
        self, loss: TripletMarginLoss, xp: Namespace, a: Array, p: Array, n: Array
    ) -> None:
        to_positive = a - p + loss.eps
        near = norm_of(xp, to_positive, loss.p)
        far = norm_of(xp, a - n + loss.eps, loss.p, (to_positive, p - n))
        self.shortfall, swapped = near.excess_over(far, n - p) + loss.margin, 0.0
        if loss.swap:
            side = norm_of(xp, p - n + loss.eps, loss.p, (-to_positive, a - n + 2 * loss.eps))
            saving = far.excess_over(side, a - p)
            swapped = xp.where(saving == 0, 0.5, xp.astype(saving > 0, a.dtype))
            self.shortfall = self.shortfall + times(xp, swapped, saving)
        active = xp.astype(self.shortfall > 0, a.dtype)
        self.near, self.far = near.gradient(active), far.gradient(active * (1 - swapped))
        self.side = side.gradient(active * swapped) if loss.swap else None
