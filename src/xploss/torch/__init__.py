"""Every loss as a `torch.nn.Module`, and in `functional` as a function."""

from xploss.torch import _generated
from xploss.torch import functional as functional
from xploss.torch._across_ranks import AcrossRanks, across_ranks
from xploss.torch._fuse_head import fuse_head
from xploss.torch._generated import *
from xploss.torch._head import LinearCrossEntropyLoss
from xploss.torch._wrappers import LinearHead, LossModule, SumModule, module

__all__ = ["LinearCrossEntropyLoss", "LinearHead", "LossModule", "SumModule", "module"]
__all__ += ["AcrossRanks", "across_ranks", "fuse_head"]
__all__ += _generated.__all__

# A checkpoint then holds the public name.
for _name in __all__:
    globals()[_name].__module__ = __name__
