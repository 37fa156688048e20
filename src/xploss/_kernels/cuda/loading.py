"""Loads each kernel once, and says so once if that cannot be done."""

import hashlib
import warnings
from collections.abc import Callable, Sequence

from xploss._graph.nodes import NotFusableError

Kernel = Callable[[int, int, bytes, int], None]
"""Queues a kernel, given its blocks, the threads in each, its struct of arguments and a stream."""

Loader = Callable[[str, Sequence[str], int], list[Kernel]]
"""Compiles source, and gives the kernels of these names on the GPU of this number."""

# Never emptied: a CUDA graph may hold a kernel long after the last call that launched it.
_loaded: dict[tuple[Loader, bytes, int], list[Kernel] | str] = {}
_warned: set[Loader] = set()


def load(loader: Loader, source: str, names: Sequence[str], device: int) -> list[Kernel]:
    """What `loader` gives. Raises `NotFusableError` if it fails."""
    key = loader, hashlib.sha256(source.encode()).digest(), device
    if key not in _loaded:
        try:
            _loaded.setdefault(key, loader(source, names, device))
        except Exception as error:  # each library on the way has exceptions of its own
            _loaded.setdefault(key, f"{type(error).__name__}: {error}")
    if not isinstance(found := _loaded[key], str):
        return found
    reason = f"the CUDA kernels cannot be compiled or loaded ({found})"
    if loader not in _warned:
        _warned.add(loader)
        warnings.warn(f"xploss runs slower, plain code, because {reason}.", RuntimeWarning, 2)
    raise NotFusableError(reason)
