"""Regression losses of relative or pooled error."""

import math
from typing import ClassVar

from xploss._loss import Domain, Input, Pointwise, Pooled, param
from xploss.special import Direction, log_ratio, row_sum, times
from xploss.typing import Array, Namespace, Param

__all__ = ["MAPELoss", "MSLELoss", "RMSELoss", "ScaleInvariantLogLoss"]

_ABOVE_MINUS_ONE = Domain(gt=-1)


def _shares(xp: Namespace, weight: Array) -> Array:
    """Each weight over its row's total, or 0 in a row without any."""
    total = row_sum(xp, weight)
    return weight * (1 / xp.where(total == 0, 1.0, total))


def _through_log(xp: Namespace, slope: Array, x: Array) -> Array:
    """The chain rule for log x, with its limit at infinity."""
    return xp.where(x == math.inf, 0.0, slope) / x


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
        return _through_log(xp, 2 * self._error(xp, pred, target), 1 + pred)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return _through_log(xp, -2 * self._error(xp, pred, target), 1 + target)

    def _error(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return log_ratio(xp, 1 + pred, 1 + target, pred - target)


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
        return Direction(xp, pred - target, _shares(xp, weight)).length

    def derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        share = _shares(xp, weight)
        return share * Direction(xp, pred - target, share).unit

    def second_derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return self.hessian_product(xp, pred, target, weight, None)

    def hessian_product(
        self, xp: Namespace, pred: Array, target: Array, weight: Array, vector: Array
    ) -> Array:
        share = _shares(xp, weight)
        error = Direction(xp, pred - target, share)
        # 1 / value enters first if it is large and last if it is small, so that no part underflows.
        raised = xp.clip(error.inverse, min=1.0) * error.unit
        bend = error.dot_of_others(raised)
        if vector is not None:
            bend = bend * vector - raised * error.dot_of_others(vector)
        return share * bend * xp.clip(error.inverse, max=1.0)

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

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", Domain.POSITIVE),
        Input("target", Domain.POSITIVE),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        share, d, mean = self._errors(xp, pred, target, weight)
        # Through the variance, since the difference of the two means cancels and may turn negative.
        value = row_sum(xp, share * (d - mean) ** 2) + (1 - self.lambda_) * mean * mean
        return xp.where(xp.isfinite(mean), value, math.inf)

    def derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _through_log(xp, self._slope(xp, pred, target, weight), pred)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _through_log(xp, -self._slope(xp, pred, target, weight), target)

    def _slope(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        """The derivative for d."""
        share, d, mean = self._errors(xp, pred, target, weight)
        return 2 * share * xp.where(xp.isinf(d), d, d - times(xp, self.lambda_, mean))

    def _errors(
        self, xp: Namespace, pred: Array, target: Array, weight: Array
    ) -> tuple[Array, Array, Array]:
        """Each element's share in a mean, d, and the mean of d."""
        share, d = _shares(xp, weight), log_ratio(xp, pred, target, pred - target)
        return share, d, row_sum(xp, share * d)
