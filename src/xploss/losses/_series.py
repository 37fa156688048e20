"""What is left of a function once its leading terms, which would cancel, are taken out."""

from xploss.special import polynomial, primitive
from xploss.typing import Array, Namespace

_STIRLING_FIT = {
    32: (
        -1.43093115e-07, 2.16361404e-06, -6.58468103e-06, -9.95343777e-07, 0.000100804595,
        -0.000485159818, -0.0012300112, 0.0826813937,
    ),
    64: (
        6.484542838117977e-12, -9.26214468874898e-12, -3.584498979791333e-11, 6.156594804781441e-11,
        6.000362343087524e-11, -1.3005608079225022e-10, -4.465019586734852e-11,
        9.028689038114294e-11, 1.740934567113458e-10, -2.670817130095666e-10,
        -9.435646033340788e-12, 4.763245677925992e-10, -1.366451072952862e-09,
        2.9443645518396685e-09, -4.216310167133003e-09, 1.23269906390453e-09, 1.539580771904326e-08,
        -5.988634973781099e-08, 1.2998248718645646e-07, -1.1717278452392028e-07,
        -4.2740730971643086e-07, 2.547366208801873e-06, -6.404042343610071e-06,
        -1.2621643028796633e-06, 0.00010076829937174035, -0.00048510438810103637,
        -0.001230010064905908, 0.0826813919108186,
    ),
}  # fmt: skip
"""By the dtype's bits, `mpmath.chebyfit` of x times Stirling's error at x, in s = 2/x − 1."""


def stirling_error(xp: Namespace, inverse: Array) -> tuple[Array, Array]:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π and its derivative, given 1/x for an x ≥ 1."""
    fit, s = _STIRLING_FIT[xp.finfo(inverse.dtype).bits], 2 * inverse - 1
    slope = [2 * n * c for n, c in enumerate(reversed(fit))][:0:-1]
    scaled = polynomial(s, fit)
    value, change = inverse * scaled, -inverse * inverse * (scaled + inverse * polynomial(s, slope))
    # The selection rounds each. A product fused into a difference would not cancel its equal.
    return xp.where(inverse == 0, 0.0, value), xp.where(inverse == 0, 0.0, change)


@primitive
def less_log1p(xp: Namespace, x: Array, log1p: Array) -> Array:
    """x − log(1 + x), given that logarithm, which is needed only away from 0."""
    near = (x >= -0.5) & (x <= 1)
    small = xp.where(near, x, 0.0)
    s = small / (2 + small)  # the logarithm is 2 atanh(s)
    odd = range(15 if xp.finfo(x.dtype).bits == 32 else 33, 1, -2)
    return xp.where(near, s * (small - s * s * polynomial(s * s, [2 / n for n in odd])), x - log1p)


class Lorentzian:
    """The parts of the function 1 + x², without a square that could overflow.

    Attributes:
        log: log(1 + x²).
        pull: x / (1 + x²).
        share: x² / (1 + x²).
    """

    def __init__(self, xp: Namespace, x: Array) -> None:
        far, huge = xp.abs(x) > 1, xp.abs(x) > 1 / float(xp.finfo(x.dtype).eps)
        small = xp.where(far, 1 / xp.where(far, x, 1.0), x)
        inverse = 1 / (1 + small * small)
        self.pull, self.share = small * inverse, xp.where(far, 1.0, small * small) * inverse
        log = xp.log1p(x * xp.where(huge, xp.sign(x), x))
        self.log = xp.where(huge, 2 * log, log)
