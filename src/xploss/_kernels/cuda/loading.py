"""Loads each kernel once."""

import hashlib
from collections.abc import Callable, Sequence

from xploss._graph.nodes import NotFusableError
from xploss._kernels.failures import giving_way

Kernel = Callable[[int, int, bytes, int], None]
"""Queues a kernel, given its blocks, the threads in each, its struct of arguments and a stream."""

Loader = Callable[[str, Sequence[str], int], list[Kernel]]
"""Compiles source, and gives the kernels of these names on the GPU of this number."""

# Never emptied: a CUDA graph may hold a kernel long after the last call that launched it.
_loaded: dict[tuple[Loader, bytes, int], list[Kernel] | str] = {}


def load(loader: Loader, source: str, names: Sequence[str], device: int) -> list[Kernel]:
    """What `loader` gives. Raises `NotFusableError` if it fails."""
    key = loader, hashlib.sha256(source.encode()).digest(), device
    if key not in _loaded:
        try:
            with giving_way("CUDA kernels", "cannot be compiled or loaded"):
                _loaded.setdefault(key, loader(source, names, device))
        except NotFusableError as error:
            _loaded.setdefault(key, str(error))
    if isinstance(found := _loaded[key], str):
        raise NotFusableError(found)
    return found
