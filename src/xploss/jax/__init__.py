"""Every loss as a JAX function. Importing this also makes every loss object a pytree."""

from xploss._former_names import resolve_former_names
from xploss.jax import _generated, _pytree
from xploss.jax._function import LossFunction, function
from xploss.jax._generated import *

__all__ = ["LossFunction", "function"]
__all__ += _generated.__all__

# A pickle then holds the public name.
for _name in __all__:
    globals()[_name].__module__ = __name__
resolve_former_names(globals())
