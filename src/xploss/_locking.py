"""The one lock around what the threads of a process set up together.

It guards the compiler, the registries and the imports that wait for a first call. There is only
one, so no two threads can take locks in opposite orders. A fork waits for it, so a child never
inherits half of such work. It is re-entrant, because a signal handler may call a loss.
"""

import _thread
import atexit
import contextlib
import functools
import importlib
import logging  # noqa: F401
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# gevent replaces `threading.RLock` with one on which its own pool of real threads can hang.
lock = _thread.RLock()

if sys.platform != "win32":
    # A fork takes the newest registered lock first. Ours must come before that of `logging`,
    # imported above for this reason, because a thread that holds ours may be about to log.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

_exiting_threads: list[int] = []


@atexit.register
def _begin_exit() -> None:
    """Waits for the work that a daemon thread may be doing under the lock."""
    with lock:
        _exiting_threads.append(_thread.get_ident())


def may_be_cut_off() -> bool:
    """Whether another thread is ending the process, and will not wait for this one."""
    return _exiting_threads not in ([], [_thread.get_ident()])


def once(function: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    """As `functools.cache`, but threads that ask at the same time all get the same object."""
    made = functools.cache(function)

    @functools.cache
    @functools.wraps(function)
    def locked(*args: Any) -> T:
        with lock:
            return made(*args)

    return locked


@once
def load(module: str) -> Any:
    """Imports a module. A child that was forked during a plain import would wait for it forever."""
    return importlib.import_module(module)


class cached_property(functools.cached_property[T]):
    """Without the lock that Python 3.11 shares between all instances, which a fork could catch."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
