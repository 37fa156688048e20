"""Fast, accurate loss functions with closed-form derivatives, for any array library."""

from xploss import _loss, boosting, losses, special, testing
from xploss._head import LinearHead, TokenStatistics
from xploss._kernels.switch import use_kernels
from xploss._loss import *
from xploss.losses import *
from xploss.plotting import plot

__version__ = "0.3.0"

__all__ = ["LinearHead", "TokenStatistics", "boosting", "plot", "special", "testing", "use_kernels"]
__all__ += _loss.__all__
__all__ += losses.__all__

# A pickle then holds the public name, which stays when a class moves to another file.
for _name in (*losses.__all__, "LinearHead", "Sum", "TokenStatistics"):
    globals()[_name].__module__ = __name__
