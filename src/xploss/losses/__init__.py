"""The built-in losses: formulas only, one module per family."""

from xploss.losses import (
    binary,
    capsule,
    censored,
    cross_entropy,
    detection,
    distillation,
    distributions,
    embedding,
    likelihood,
    margin,
    multiclass,
    multiclass_margin,
    ordinal,
    overlap,
    policy,
    ranking,
    regression,
    relative,
    robust,
    segmentation,
)
from xploss.losses.binary import *  # noqa: F403
from xploss.losses.capsule import *  # noqa: F403
from xploss.losses.censored import *  # noqa: F403
from xploss.losses.cross_entropy import *  # noqa: F403
from xploss.losses.detection import *  # noqa: F403
from xploss.losses.distillation import *  # noqa: F403
from xploss.losses.distributions import *  # noqa: F403
from xploss.losses.embedding import *  # noqa: F403
from xploss.losses.likelihood import *  # noqa: F403
from xploss.losses.margin import *  # noqa: F403
from xploss.losses.multiclass import *  # noqa: F403
from xploss.losses.multiclass_margin import *  # noqa: F403
from xploss.losses.ordered import *  # noqa: F403
from xploss.losses.ordinal import *  # noqa: F403
from xploss.losses.overlap import *  # noqa: F403
from xploss.losses.pairs import *  # noqa: F403
from xploss.losses.policy import *  # noqa: F403
from xploss.losses.ranking import *  # noqa: F403
from xploss.losses.regression import *  # noqa: F403
from xploss.losses.relative import *  # noqa: F403
from xploss.losses.robust import *  # noqa: F403
from xploss.losses.segmentation import *  # noqa: F403

# Those that are one formula, which the losses over all pairs are not.
__all__: list[str] = []
__all__ += binary.__all__
__all__ += capsule.__all__
__all__ += censored.__all__
__all__ += cross_entropy.__all__
__all__ += detection.__all__
__all__ += distillation.__all__
__all__ += distributions.__all__
__all__ += embedding.__all__
__all__ += likelihood.__all__
__all__ += margin.__all__
__all__ += multiclass.__all__
__all__ += multiclass_margin.__all__
__all__ += ordinal.__all__
__all__ += overlap.__all__
__all__ += policy.__all__
__all__ += ranking.__all__
__all__ += regression.__all__
__all__ += relative.__all__
__all__ += robust.__all__
__all__ += segmentation.__all__
