"""Shares a kernel's chunks between the calling thread and a few helpers.

The caller never waits for a helper to start: it takes whatever chunks are left. So a busy or a slow
pool costs little, and calls from several threads cannot block each other. An executor's futures
would make it wait, and would refuse work from threads that outlive the main one.
"""

import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_PATIENCE = 1 << 20
"""How often the caller checks on a helper's last chunk before it yields the CPU."""


class _Pool:
    def __init__(self) -> None:
        self.tasks: SimpleQueue[tuple[Callable[..., int], Any, int]] = SimpleQueue()
        self._size = 0
        self._lock = threading.Lock()

    def grow_to(self, size: int) -> None:
        with self._lock:
            while self._size < size:
                try:
                    threading.Thread(target=self._work, name="xploss", daemon=True).start()
                except RuntimeError:  # at shutdown, or at the process's limit
                    return
                self._size += 1

    def _work(self) -> None:
        while True:
            kernel, block, first = self.tasks.get()
            kernel(block, first, 0)


_pool = _Pool()
if os.name == "posix":
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def available_cpus() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def openmp_limit() -> int:
    """The number of threads that `OMP_NUM_THREADS` allows, or that there are CPUs for."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) if outermost.isdigit() else 0) or available_cpus()


def run_shared(kernel: Callable[..., int], block: Any, chunks: int, threads: int) -> None:
    """Returns once every chunk is done."""
    _pool.grow_to(threads - 1)
    try:
        for helper in range(1, threads):
            # Far apart, so that no two threads fault in the same page of a fresh result.
            _pool.tasks.put((kernel, block, helper * chunks // threads))
        _wait(kernel, block)
    except BaseException:
        _wait(kernel, block)  # even on Ctrl-C, no helper may outlive the arrays
        raise


def _wait(kernel: Callable[..., int], block: Any) -> None:
    while not kernel(block, 0, _PATIENCE):
        time.sleep(0)
