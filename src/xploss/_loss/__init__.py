"""What every loss shares. These names are all that a loss is written with, ours or a user's."""

from xploss._loss.fields import as_axis, nested, option, param
from xploss._loss.loss import Loss
from xploss._loss.pairs import AllPairs, Comparison, Pairs
from xploss._loss.shapes import Agreement, Multiclass, Pointwise, Pooled, Residual, Rowwise
from xploss._loss.sums import Sum
from xploss._loss.windows import Moments, Windowed
from xploss._plan.arguments import ClassTarget, Components
from xploss._plan.declarations import Domain, Input

__all__ = ["Agreement", "Multiclass", "Pointwise", "Pooled", "Residual", "Rowwise"]
__all__ += ["AllPairs", "ClassTarget", "Comparison", "Components", "Domain", "Input", "Pairs"]
__all__ += ["Loss", "Moments", "Sum", "Windowed", "as_axis", "nested", "option", "param"]
