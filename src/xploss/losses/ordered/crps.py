"""The continuous ranked probability score of an ensemble, from its members' ranks."""

from typing import ClassVar

from xploss._graph.ordered import rank
from xploss._loss import Input, Rowwise, option
from xploss.special import row_sum, times
from xploss.typing import Array, Namespace


class EnsembleCRPSLoss(Rowwise):
    r"""The continuous ranked probability score of M samples from a forecast.

    Use it for an ensemble, or any model that draws samples. It is least when they are spread as
    the target is, and for one member it is the absolute error, fair or not. It takes M log M time.

    $$ \ell = \frac1M \sum_i |x_i - y| - \frac1{2M^2} \sum_{i,j} |x_i - x_j| $$

    Equal members are ranked in their order, so the gradient can part them. A `where` of the
    prediction's shape leaves out missing members.

    Args:
        fair: Whether M(M − 1) replaces M², so that a small ensemble gains nothing by being narrow.
        axis: The axis of the members. The target lacks it.

    Examples:
        >>> xploss.EnsembleCRPSLoss().value_and_grad([[0.0, 4.0]], [1.0])
        (np.float64(1.0), array([[-0.25,  0.25]]))

    References:
        Gneiting and Raftery (2007), Strictly proper scoring rules, prediction, and estimation.
        Ferro (2014), Fair scores for ensemble forecasts.
    """

    fair: bool = option(default=False, choices=(False, True))

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", per_row=True))
    takes_weight: ClassVar[bool] = True

    def formula(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        # Each member's slope has the sign of its error, so no terms cancel.
        return row_sum(xp, times(xp, self.derivative(xp, pred, target, weight), pred - target))

    def derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        size = xp.ones_like(target) * row_sum(xp, weight)
        others = xp.where(size > 1, size - 1, 1.0) if self.fair else size
        # Missing members come last, even after an infinite one.
        keys = xp.where(weight > 0, xp.clip(pred, max=float(xp.finfo(pred.dtype).max)), xp.inf)
        below_less_above = 2 * xp.astype(rank(xp, keys), pred.dtype) - (size - 1)
        return weight * (xp.sign(pred - target) * others - below_less_above) / (size * others)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return row_sum(xp, weight * xp.sign(target - pred)) / row_sum(xp, weight)

    def second_derivative(self, xp: Namespace, pred: Array, *_: Array) -> Array:
        return xp.zeros_like(pred)

    def hessian_product(self, xp: Namespace, pred: Array, *_: Array) -> Array:
        return xp.zeros_like(pred)
