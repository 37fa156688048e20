"""Helpers for code that `torch.compile` may trace, but that must not import torch.

If torch removes the private names used here, a compiled call runs the formulas, or breaks the
graph.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from xploss._locking import load

F = TypeVar("F", bound=Callable[..., Any])


def constant(function: F) -> F:
    """Marks a function so that Dynamo calls it, without tracing, and treats the result as constant.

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
    """Calls `load` from code that Dynamo traces. That code then gets the module with `import`."""
    load(module)
