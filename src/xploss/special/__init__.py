"""Stable primitives for formulas, written in the array API standard.

Row functions work along the last axis, and keep it with length 1 in a per-row result. Each function
is fused in kernels, and is safe to differentiate to any order.
"""

from xploss._graph.primitives import primitive, sum_of_others
from xploss.special._elementwise import (
    Logistic,
    clamp,
    log_ratio,
    magnitude,
    polynomial,
    relu,
    safe_factor,
    sigmoid,
    softplus,
    times,
    times_exp,
    xlogy,
)
from xploss.special._gamma import digamma, lgamma
from xploss.special._normal import erf, erfc, inverse_mills, log_ndtr
from xploss.special._rows import (
    Direction,
    Softmax,
    count_at_peak,
    log_softmax,
    logsumexp,
    norm,
    row_sum,
)

__all__ = [
    "Direction",
    "Logistic",
    "Softmax",
    "clamp",
    "count_at_peak",
    "digamma",
    "erf",
    "erfc",
    "inverse_mills",
    "lgamma",
    "log_ndtr",
    "log_ratio",
    "log_softmax",
    "logsumexp",
    "magnitude",
    "norm",
    "polynomial",
    "primitive",
    "relu",
    "row_sum",
    "safe_factor",
    "sigmoid",
    "softplus",
    "sum_of_others",
    "times",
    "times_exp",
    "xlogy",
]
