"""Losses of a matrix product that is too large to hold: one loop, and its form in each library."""

from xploss._backends.blocks import eager
from xploss._backends.blocks.loop import InBlocks
from xploss._backends.protocol import Backend
from xploss._internals.dynamo import preload
from xploss._locking import load
from xploss._plan.request import Operands, Request
from xploss.typing import Array


def run(
    backend: Backend, loss: InBlocks, request: Request, operands: Operands
) -> tuple[Array, ...]:
    """The requested outputs, in the library of `backend`."""
    # Not by `sys.modules`, which torch.compile would walk while its own imports change it.
    name = getattr(backend, "__name__", None)
    if name == "xploss._backends.torch":
        preload("xploss._backends.blocks.torch")
        import xploss._backends.blocks.torch as torch_blocks

        return torch_blocks.run(loss, request, operands)
    if name == "xploss._backends.jax":
        return load("xploss._backends.blocks.jax").run(loss, request, operands)
    return eager.run(backend, loss, request, operands)
