"""The built-in losses: formulas only, one module per family."""

from xploss.losses.binary import BCEWithLogitsLoss
from xploss.losses.capsule import CapsuleMarginLoss, MarginLoss
from xploss.losses.multiclass import CrossEntropyLoss
from xploss.losses.regression import HalfSumSquaredErrorLoss, MSELoss, SumSquaredErrorLoss

__all__ = [
    "BCEWithLogitsLoss",
    "CapsuleMarginLoss",
    "CrossEntropyLoss",
    "HalfSumSquaredErrorLoss",
    "MSELoss",
    "MarginLoss",
    "SumSquaredErrorLoss",
]
