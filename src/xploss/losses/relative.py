"""Regression losses of relative or pooled error."""

import math
from typing import ClassVar

from xploss._loss.fields import param
from xploss._loss.shapes import Pointwise, Pooled
from xploss._plan.declarations import Input
from xploss._plan.domains import POSITIVE, Domain
from xploss.special import log_ratio, row_sum, sum_of_others
from xploss.typing import Array, Namespace, Param

__all__ = ["MAPELoss", "MSLELoss", "RMSELoss", "ScaleInvariantLogLoss"]

_ABOVE_MINUS_ONE = Domain(gt=-1)


def _shares(xp: Namespace, weight: Array) -> Array:
    """Each weight over its row's total, or 0 in a row without any."""
    total = row_sum(xp, weight)
    return weight * (1 / xp.where(total == 0, 1.0, total))


class MAPELoss(Pointwise):
    r"""The absolute error as a fraction of the target: 0.1 means 10%.

    Use it when targets span several magnitudes and stay away from 0. There is no epsilon, so at a
    target of 0 the loss is infinite unless the prediction is 0 too. Leave such targets out with
    `where=target != 0`.

    $$ \ell = \frac{|\text{pred} - \text{target}|}{|\text{target}|} $$

    Examples:
        >>> xploss.MAPELoss(reduction="none")([110.0, -1.0], [100.0, -2.0])
        array([0.1, 0.5])

    References:
        de Myttenaere, Golden, Le Grand and Rossi (2016), Mean absolute percentage error for
        regression models.
    """

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.abs((pred - target) / self._divisor(xp, pred, target))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.sign(pred - target) / xp.abs(self._divisor(xp, pred, target))

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.zeros_like(pred)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        divisor = self._divisor(xp, pred, target)
        return xp.sign(target - pred) * (pred / divisor) / xp.abs(divisor)

    def _divisor(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return xp.where((pred == 0) & (target == 0), 1.0, target)


class MSLELoss(Pointwise):
    r"""The squared error between the logarithms of 1 + pred and 1 + target.

    Use it for counts and prices, where a ratio matters more than a difference. Both inputs must
    exceed −1, and neither is clipped.

    $$ \ell = \left( \log(1 + \text{pred}) - \log(1 + \text{target}) \right)^2 $$

    Examples:
        >>> xploss.MSLELoss(reduction="none")([1.0, 199.0], [0.0, 99.0])
        array([0.48045301, 0.48045301])

    References:
        Tofallis (2015), A better measure of relative prediction accuracy for model selection and
        model estimation.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", _ABOVE_MINUS_ONE),
        Input("target", _ABOVE_MINUS_ONE),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._error(xp, pred, target) ** 2

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._through_log(xp, 2 * self._error(xp, pred, target), pred)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return 2 * self._through_log(xp, 1 - self._error(xp, pred, target), pred) / (1 + pred)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._through_log(xp, -2 * self._error(xp, pred, target), target)

    def _error(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return log_ratio(xp, 1 + pred, 1 + target, pred - target)

    def _through_log(self, xp: Namespace, slope: Array, x: Array) -> Array:
        """The chain rule for log(1 + x), with its limit at infinity."""
        return xp.where(x == math.inf, 0.0, slope) / (1 + x)


class _RootMeanSquare:
    """The weighted root mean square of each row of `r`, and the parts of its derivatives."""

    def __init__(self, xp: Namespace, r: Array, weight: Array) -> None:
        self._xp = xp
        self._share = _shares(xp, weight)
        peak = xp.max(xp.where(weight == 0, 0.0, xp.abs(r)), axis=-1, keepdims=True)
        # Scaling by a power of two is exact, and keeps the squares in range.
        _, exponents = math.frexp(xp.finfo(r.dtype).max)
        limit, step = 2.0 ** (exponents // 3), 2.0 ** (2 * exponents // 3)
        up = xp.where(peak < 1 / limit, step, xp.ones_like(peak))
        down = xp.where(peak > limit, 1 / step, xp.ones_like(peak))
        raised = r * up
        # The peak does not bound an element of weight 0.
        raised = xp.where((weight == 0) & (xp.abs(raised * down) > 4 * limit), 0.0, raised)
        scaled = raised * down
        squares = row_sum(xp, self._share * scaled * scaled)
        zero = squares == 0
        root = xp.sqrt(xp.where(zero, 1.0, squares))
        self.value = xp.where(zero, 0.0, root / (up * down))
        # Derivatives are scaled down last, so that none of their parts underflows.
        self._down = down
        self._inverse = (1 / root) * xp.where(zero, 0.0, up)
        self._relative = xp.where(zero, 0.0, raised * (1 / root)) * down
        self.gradient = self._share * self._relative

    def hessian_diagonal(self) -> Array:
        """The Hessian is (diag(share) − gradient ⊗ gradient) / value."""
        return self._diagonal() * self._down

    def hessian_product(self, vector: Array) -> Array:
        across = self.gradient * self._inverse * self._others(self.gradient * vector)
        return (self._diagonal() * vector - across) * self._down

    def _diagonal(self) -> Array:
        # From the other elements' squares, since 1 minus an element's own may cancel.
        return self._share * self._others(self.gradient * self._inverse * self._relative)

    def _others(self, x: Array) -> Array:
        return sum_of_others(self._xp, x, self.gradient * self._relative > 0.5)


class RMSELoss(Pooled):
    r"""The root of the mean squared error, in the units of the target.

    Use it where the gradient's size should not depend on the size of the errors. At a perfect fit
    the gradient is 0.

    $$ \ell = \sqrt{\frac{\sum_i w_i (\text{pred}_i - \text{target}_i)^2}{\sum_i w_i}} $$

    A `sample_weight` or `where` that reaches a pooled axis is the w inside the root.

    Args:
        axis: The axis or axes to average over. None means all of them, the first included.

    Examples:
        >>> xploss.RMSELoss()([[1.0, 7.0], [5.0, 5.0]], [[0, 0], [0, 0]])
        np.float64(5.0)

    References:
        Hyndman and Koehler (2006), Another look at measures of forecast accuracy.
    """

    weights_inside: ClassVar[bool] = True
    pools_samples: ClassVar[bool] = True

    def formula(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _RootMeanSquare(xp, pred - target, weight).value

    def derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _RootMeanSquare(xp, pred - target, weight).gradient

    def second_derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _RootMeanSquare(xp, pred - target, weight).hessian_diagonal()

    def hessian_product(
        self, xp: Namespace, pred: Array, target: Array, weight: Array, vector: Array
    ) -> Array:
        return _RootMeanSquare(xp, pred - target, weight).hessian_product(vector)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return -self.derivative(xp, pred, target, weight)


class ScaleInvariantLogLoss(Pooled):
    r"""The squared error of logarithms, which forgives a factor common to a whole sample.

    Use it for depth from a single image, whose overall scale is ambiguous. Both inputs must be
    positive; leave out pixels without a depth by `where=target > 0`. With
    d = log pred − log target, and means over a sample's remaining elements:

    $$ \ell = \operatorname{mean}(d^2) - \lambda \operatorname{mean}(d)^2 $$

    Args:
        lambda_: How much of the common factor is forgiven: none at 0, and all of it at 1.
        axis: The axis or axes to average over. None means all but the first, or the only one.

    Examples:
        >>> xploss.ScaleInvariantLogLoss(lambda_=1.0)([[2.0, 8.0]], [[1.0, 4.0]])
        np.float64(0.0)

    References:
        Eigen, Puhrsch and Fergus (2014), Depth map prediction from a single image using a
        multi-scale deep network, Eq. 4.
    """

    lambda_: Param = param(default=0.5, ge=0, le=1)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred", POSITIVE), Input("target", POSITIVE))

    def formula(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        share, d, mean = self._errors(xp, pred, target, weight)
        # Through the variance, since the difference of the two means cancels and may turn negative.
        value = row_sum(xp, share * (d - mean) ** 2) + (1 - self.lambda_) * mean * mean
        return xp.where(xp.isfinite(mean), value, math.inf)

    def derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        share, d, mean = self._errors(xp, pred, target, weight)
        return 2 * share * (d - self.lambda_ * mean) / pred

    def second_derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        share, d, mean = self._errors(xp, pred, target, weight)
        return 2 * share * ((1 - d + self.lambda_ * (mean - share)) / pred) / pred

    def hessian_product(
        self, xp: Namespace, pred: Array, target: Array, weight: Array, vector: Array
    ) -> Array:
        share, d, mean = self._errors(xp, pred, target, weight)
        shift = row_sum(xp, share * vector / pred)
        own = (1 - d + self.lambda_ * mean) * vector / pred
        return 2 * share * (own - self.lambda_ * shift) / pred

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        share, d, mean = self._errors(xp, pred, target, weight)
        return -2 * share * (d - self.lambda_ * mean) / target

    def _errors(
        self, xp: Namespace, pred: Array, target: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        """Each element's share in a mean, d, and the mean of d."""
        share, d = _shares(xp, weight), log_ratio(xp, pred, target, pred - target)
        return share, d, row_sum(xp, share * d)
