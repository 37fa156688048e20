"""Losses of the local structure of images."""

import math
from numbers import Integral
from typing import Any, ClassVar

from xploss._loss import Moments, Windowed, option, param
from xploss.typing import Array, Namespace, Param

__all__ = ["SSIMLoss"]


class _Dissimilarity(Moments):
    data_range: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, *means: Array) -> Array:
        # In terms of the sum and the gap, nothing cancels where the two images are alike.
        total, gap, total_square, gap_square, centre = means
        level, of_total, of_gap = total + centre, total_square - total**2, gap_square - gap**2
        c1, c2 = (2 * (k * self.data_range) ** 2 for k in (0.01, 0.03))
        luminance = 2 * gap**2 / (level**2 + gap**2 + c1)
        structure = 2 * of_gap / (of_total + of_gap + c2)
        return luminance + structure * (1 - luminance)


def _odd(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1 or value % 2 == 0:
        raise ValueError("must be a positive odd number")
    return int(value)


def _positive(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError("must be positive")
    return float(value)


class SSIMLoss(Windowed):
    r"""One minus the structural similarity of two images or volumes.

    Use it to restore or compress images, often added to `L1Loss`. The inputs have an axis of
    samples first, two or three axes of pixels, and one of channels. Means μ, variances σ² and the
    covariance σₓᵧ are taken in a Gaussian window, and L is `data_range`. A sample's loss is the
    mean over its channels, and over the windows that lie wholly within it, of

    $$ \ell = 1 - \frac{2 \mu_x \mu_y + (0.01 L)^2}{\mu_x^2 + \mu_y^2 + (0.01 L)^2} \cdot
       \frac{2 \sigma_{xy} + (0.03 L)^2}{\sigma_x^2 + \sigma_y^2 + (0.03 L)^2} $$

    That is scikit-image's, with `gaussian_weights=True` and `use_sample_covariance=False`.

    Args:
        data_range: The distance from the least to the greatest possible value: 255 for bytes.
            In float32 the variances lose their digits if the pixels span far more than this.
        window: The window's width in pixels, which is odd. scikit-image takes
            `2 * int(3.5 * sigma + 0.5) + 1`.
        sigma: The standard deviation of its weights, in pixels.
        channel_axis: The axis of the channels, or None if there is none.

    Examples:
        >>> import numpy as np
        >>> grey = np.full((1, 16, 16, 3), 0.5)
        >>> float(xploss.SSIMLoss()(grey / 2, grey).round(3))
        0.2

    References:
        Wang, Bovik, Sheikh and Simoncelli (2004), Image quality assessment: from error visibility
        to structural similarity.
    """

    data_range: Param = param(default=1.0, gt=0)
    window: int = option(default=11, convert=_odd)
    sigma: float = option(default=1.5, convert=_positive)

    local: ClassVar[Moments] = _Dissimilarity()

    def taps(self) -> list[float]:
        """A Gaussian."""
        half = self.window // 2
        return [math.exp(-((i / self.sigma) ** 2) / 2) for i in range(-half, half + 1)]
