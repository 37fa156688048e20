"""Fast, accurate loss functions with closed-form derivatives, for any array library."""

from xploss import boosting, special, testing
from xploss import losses as _losses
from xploss._kernels.switch import use_kernels
from xploss._loss.fields import option, param
from xploss._loss.loss import Loss
from xploss._loss.shapes import Agreement, Multiclass, Pointwise, Pooled, Residual, Rowwise
from xploss._loss.sums import Sum
from xploss._plan.arguments import ClassTarget
from xploss._plan.declarations import Domain, Input
from xploss.losses import *  # noqa: F403
from xploss.losses import ordered as _ordered
from xploss.losses import pairs as _pairs
from xploss.losses.linear_head import LinearHead, TokenStatistics
from xploss.losses.ordered import *  # noqa: F403
from xploss.losses.pairs import *  # noqa: F403
from xploss.plotting import plot

__version__ = "0.2.0"

__all__ = [
    "Agreement",
    "ClassTarget",
    "Domain",
    "Input",
    "LinearHead",
    "Loss",
    "Multiclass",
    "Pointwise",
    "Pooled",
    "Residual",
    "Rowwise",
    "Sum",
    "TokenStatistics",
    "boosting",
    "option",
    "param",
    "plot",
    "special",
    "testing",
    "use_kernels",
]
__all__ += _losses.__all__
__all__ += _ordered.__all__
__all__ += _pairs.__all__

# A pickle then holds the public name, which stays when a class moves to another file.
for _name in (
    *_losses.__all__,
    *_ordered.__all__,
    *_pairs.__all__,
    "LinearHead",
    "Sum",
    "TokenStatistics",
):
    globals()[_name].__module__ = __name__
