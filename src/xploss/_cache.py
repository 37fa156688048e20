"""The caches of traced, planned and compiled code, which share one limit in bytes.

A plan keeps its kernels alive, and a kernel its graph, so dropping entries from one cache would
free nothing. At the limit they are all emptied, and whatever is still in use is made again.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

LIMIT = 192 * 2**20
"""Three quarters of the promised 256 MB, since sizes are estimates."""

_caches: list[Any] = []
_used = 0


def cached(
    size: int | Callable[[Any], int],
) -> Callable[[Callable[..., T]], "functools._lru_cache_wrapper[T]"]:
    """As `functools.cache`. `size` is the bytes that an entry keeps, or finds them from it."""

    def decorate(function: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
        @functools.cache
        @functools.wraps(function)
        def charging(*args: Any, **keywords: Any) -> T:
            result = function(*args, **keywords)
            charge(size if isinstance(size, int) else size(result))
            return result

        _caches.append(charging)
        return charging

    return decorate


def charge(size: int) -> None:
    """Counts bytes that a cache has begun to keep."""
    global _used
    if _used + size > LIMIT:
        clear()
    _used += size


def clear() -> None:
    """Empties every cache."""
    global _used
    _used = 0
    for cache in _caches:
        cache.cache_clear()
