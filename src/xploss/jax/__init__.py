"""Every loss as a JAX function. Importing this also makes every loss object a pytree."""

from xploss.jax import _generated, _pytree  # noqa: F401
from xploss.jax._function import LossFunction, function
from xploss.jax._generated import *  # noqa: F403

__all__ = ["LossFunction", "function"]
__all__ += _generated.__all__

# A pickle then holds the public name.
for _name in __all__:
    globals()[_name].__module__ = __name__
