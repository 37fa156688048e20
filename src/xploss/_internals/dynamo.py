"""What code that `torch.compile` may trace needs of it before torch is imported.

If these names vanish, a compiled call runs the formulas, or breaks the graph.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from xploss._locking import load

F = TypeVar("F", bound=Callable[..., Any])


def constant(function: F) -> F:
    """Has Dynamo run a function instead of tracing it, and take its result for a constant.

    `torch.compiler.assume_constant_result` sets the same mark, but takes a second to import.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant
def torch_is_compiling() -> bool:
    """Whether `torch.compile` is tracing in this thread. It imports nothing."""
    context = getattr(sys.modules.get("torch._guards"), "TracingContext", None)
    return hasattr(context, "try_get") and context.try_get() is not None  # type: ignore[union-attr]


@constant
def preload(module: str) -> None:
    """As `load`, for code that Dynamo traces. An import statement then gives it the module."""
    load(module)
