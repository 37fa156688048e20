"""Losses of a residual that discount outliers, or one side."""

import math
from typing import ClassVar

from xploss._loss import Input, Residual, param
from xploss.losses._series import Lorentzian
from xploss.special import clamp
from xploss.typing import Array, Namespace, Param

__all__ = ["CauchyLoss", "ExpectileLoss", "TukeyLoss"]


class ExpectileLoss(Residual):
    r"""The squared error with a weight for each side, whose minimiser is an expectile.

    Use it as a smooth `QuantileLoss`, when too low and too high have different costs.
    With r = pred − target:

    $$ \ell = \begin{cases} \alpha r^2 & r < 0 \\ (1 - \alpha) r^2 & r \ge 0 \end{cases} $$

    Args:
        expectile_alpha: The level α, or a vector of Q levels. With a vector the prediction has
            shape `(..., Q)`, and the target may have shape `(...)`.

    Examples:
        >>> xploss.ExpectileLoss(0.75, reduction="none")([-2.0, 2.0], [0.0, 0.0])
        array([3., 1.])

    References:
        Newey and Powell (1987), Asymmetric least squares estimation and testing.
    """

    expectile_alpha: Param = param(default=0.5, gt=0, lt=1)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", broadcasts="expectile_alpha"),
    )

    def formula(self, xp: Namespace, r: Array) -> Array:
        return self._weight(xp, r) * r * r

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return 2 * self._weight(xp, r) * r

    def _weight(self, xp: Namespace, r: Array) -> Array:
        return xp.where(r < 0, self.expectile_alpha, 1 - self.expectile_alpha)


class CauchyLoss(Residual):
    r"""Quadratic near the target and logarithmic far away, so an outlier's pull fades.

    Use it when some targets are grossly wrong. It is not convex. With r = pred − target:

    $$ \ell = \log \left( 1 + \tfrac12 (r / \text{scale})^2 \right) $$

    Args:
        scale: The size of an ordinary error. The pull is strongest at √2 times this.

    Examples:
        >>> xploss.CauchyLoss(reduction="none").grad([1.0, 1000.0], [0.0, 0.0])
        array([0.66666667, 0.002     ])

    References:
        Barron (2019), A general and adaptive robust loss function, Eq. 5.
    """

    scale: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        return Lorentzian(xp, r * self._rate).log

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return 2 * self._rate * Lorentzian(xp, r * self._rate).pull

    @property
    def _rate(self) -> Array:
        return math.sqrt(0.5) / self.scale


class TukeyLoss(Residual):
    r"""Tukey's biweight: half the squared error near the target, and constant beyond `c`.

    Use it to ignore outliers altogether, starting from a fit that is already close. It is not
    convex. With r = pred − target:

    $$ \ell = \frac{c^2}{6} \left( 1 - \max(0, 1 - r^2 / c^2)^3 \right) $$

    Args:
        c: The size of error from which a sample has no pull. The default suits errors whose
            standard deviation is 1.

    Examples:
        >>> xploss.TukeyLoss(c=3.0).value_and_grad([100.0], [0.0])
        (np.float64(1.5), array([0.]))

    References:
        Beaton and Tukey (1974), The fitting of power series, meaning polynomials, illustrated on
        band-spectroscopic data.
    """

    c: Param = param(default=4.685, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        r, rest = self._parts(xp, r)
        return r * (r * (1 / 6)) * (1 + rest + rest * rest)  # 1 − rest³ would cancel

    def derivative(self, xp: Namespace, r: Array) -> Array:
        r, rest = self._parts(xp, r)
        return r * rest * rest

    def _parts(self, xp: Namespace, r: Array) -> tuple[Array, Array]:
        r = clamp(xp, r, self.c)
        u = r / self.c
        return r, 1 - u * u
