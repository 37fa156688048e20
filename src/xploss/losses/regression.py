"""Losses of real-valued predictions."""

from typing import ClassVar

from xploss._core.shapes import Residual
from xploss.typing import Array, Namespace

__all__ = ["HalfSumSquaredErrorLoss", "MSELoss", "SumSquaredErrorLoss"]


class MSELoss(Residual):
    r"""The squared error, whose minimiser is the mean of the targets.

    Use it for regression when errors are roughly Gaussian and outliers are rare.

    $$ \ell = (\text{pred} - \text{target})^2 $$

    Examples:
        >>> xploss.MSELoss().value_and_grad([1.0, 3.0], [0.0, 1.0])
        (np.float64(2.5), array([1., 2.]))

    References:
        Legendre (1805), Nouvelles méthodes pour la détermination des orbites des comètes.
    """

    def formula(self, xp: Namespace, r: Array) -> Array:
        return r * r

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return 2 * r

    def second_derivative(self, xp: Namespace, r: Array) -> Array:
        return xp.full_like(r, 2)


class SumSquaredErrorLoss(MSELoss):
    r"""The squared error, summed over each sample's outputs and averaged over the samples.

    Use it where a method's step size assumes this scale: with C outputs it is C times `MSELoss`.
    The samples lie along the first axis, so shape `(N,)` is N samples of one output.

    $$ L = \frac{1}{N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$

    Examples:
        >>> xploss.SumSquaredErrorLoss()([[1.0, 2.0], [0.0, 3.0]], [[0, 0], [0, 0]])
        np.float64(7.0)

    References:
        The error of FSRE-AdaTSK, as in the highFIS package.
    """

    sums_each_sample: ClassVar[bool] = True


class HalfSumSquaredErrorLoss(SumSquaredErrorLoss):
    r"""Half of `SumSquaredErrorLoss`, so that each sample's gradient is its residual.

    Use it where a method's step size assumes this scale: with C outputs it is C/2 times `MSELoss`.

    $$ L = \frac{1}{2N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$

    Examples:
        >>> xploss.HalfSumSquaredErrorLoss().grad([[1.0, 2.0], [0.0, 3.0]], [[0, 0], [0, 0]])
        array([[0.5, 1. ],
               [0. , 1.5]])

    References:
        The error of DG-TSK, and Eq. 28 of DG-ALETSK, as in the highFIS package.
    """

    def formula(self, xp: Namespace, r: Array) -> Array:
        return r * (0.5 * r)  # halved first, since the square alone may overflow

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return r

    def second_derivative(self, xp: Namespace, r: Array) -> Array:
        return xp.ones_like(r)
