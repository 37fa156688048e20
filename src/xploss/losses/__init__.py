"""The built-in losses: mathematics only, one module per family."""

from xploss.losses.binary import *
from xploss.losses.capsule import *
from xploss.losses.censored import *
from xploss.losses.class_margins import *
from xploss.losses.cross_entropy import *
from xploss.losses.detection import *
from xploss.losses.distillation import *
from xploss.losses.distributions import *
from xploss.losses.embedding import *
from xploss.losses.likelihood import *
from xploss.losses.margin import *
from xploss.losses.multiclass import *
from xploss.losses.multiclass_margin import *
from xploss.losses.ordered import *
from xploss.losses.ordinal import *
from xploss.losses.overlap import *
from xploss.losses.pairs import *
from xploss.losses.policy import *
from xploss.losses.ranking import *
from xploss.losses.regression import *
from xploss.losses.relative import *
from xploss.losses.robust import *
from xploss.losses.segmentation import *
from xploss.losses.structure import *

__all__ = [name for name, x in globals().items() if isinstance(x, type)]
