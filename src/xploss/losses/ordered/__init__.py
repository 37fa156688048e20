"""The losses that sort or scan each row."""

from xploss.losses.ordered.crps import EnsembleCRPSLoss
from xploss.losses.ordered.ctc import CTCLoss
from xploss.losses.ordered.lovasz import LovaszSoftmaxLoss
from xploss.losses.ordered.pairwise import PairwiseLogisticLoss
from xploss.losses.ordered.risk_sets import CoxLoss, ListMLELoss
from xploss.losses.ordered.sparsemax import SparsemaxLoss

__all__ = [
    "CTCLoss",
    "CoxLoss",
    "EnsembleCRPSLoss",
    "ListMLELoss",
    "LovaszSoftmaxLoss",
    "PairwiseLogisticLoss",
    "SparsemaxLoss",
]
