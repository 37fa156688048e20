"""Fast, accurate loss functions with closed-form derivatives, for any array library."""

from xploss import boosting, special, testing
from xploss import losses as _losses
from xploss._core.class_target import ClassTarget
from xploss._core.domains import Domain
from xploss._core.fields import Input, option, param
from xploss._core.loss import Loss
from xploss._core.shapes import Agreement, Multiclass, Pointwise, Pooled, Residual, Rowwise
from xploss._kernels.switch import use_kernels
from xploss.losses import *  # noqa: F403
from xploss.plotting import plot

__version__ = "0.1.0"

__all__ = [
    "Agreement",
    "ClassTarget",
    "Domain",
    "Input",
    "Loss",
    "Multiclass",
    "Pointwise",
    "Pooled",
    "Residual",
    "Rowwise",
    "boosting",
    "option",
    "param",
    "plot",
    "special",
    "testing",
    "use_kernels",
]
__all__ += _losses.__all__

# A pickle then holds the public name, which stays when a class moves to another file.
for _name in _losses.__all__:
    globals()[_name].__module__ = __name__
