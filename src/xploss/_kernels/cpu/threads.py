"""The threads that help with NumPy calls. torch and XLA lend their own.

Each is a daemon that stays in native code. It has a mailbox for one job, and sleeps on a lock.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xploss._kernels.cpu.ir import Value
    from xploss._kernels.cpu.jit import Code

Threads = Callable[[int], tuple[int, int, int]]
"""Given how many threads a call could use, gives its `recruit`, `context` and `threads`."""

_MOST_HELPERS = 255
_MAILBOX = ("job", "lock")
_LOOKS_BEFORE_SLEEP = 8000
"""For some tens of microseconds, in which the next launch of a call would arrive."""

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


class _Pool:
    def __init__(self) -> None:
        self._mailboxes = (ctypes.c_int64 * len(_MAILBOX) * _MOST_HELPERS)()
        self._size = 0
        self._lock = threading.RLock()

    def __call__(self, wanted: int) -> tuple[int, int, int]:
        threads = min(wanted, openmp_limit(), available_cpus(), _MOST_HELPERS + 1)
        if self._size < threads - 1:
            self._grow_to(threads - 1)
        return _code()["recruit"], ctypes.addressof(self._mailboxes), threads

    def _grow_to(self, size: int) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_code()["serve"])
        with self._lock:
            while self._size < size:
                mailbox = self._mailboxes[self._size]
                mailbox[_MAILBOX.index("lock")] = _new_lock()
                self._size += 1
                try:
                    threading.Thread(None, serve, "xploss", (mailbox,), daemon=True).start()
                except RuntimeError:  # at shutdown, or at the process's limit
                    return


own_threads = _Pool()
if os.name == "posix":
    os.register_at_fork(after_in_child=own_threads.__init__)  # type: ignore[misc]


def available_cpus() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def openmp_limit() -> int:
    """The number of threads that `OMP_NUM_THREADS` allows, or that there are CPUs for."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) if outermost.isdigit() else 0) or available_cpus()


@cache
def _code() -> "Code":
    from xploss._kernels.cpu import runtime
    from xploss._kernels.cpu.ir import Function, Words
    from xploss._kernels.cpu.jit import Code

    # CPython's locks exist on every platform, and need no GIL.
    acquire, release = (
        ctypes.cast(getattr(ctypes.pythonapi, f"PyThread_{name}_lock"), ctypes.c_void_p).value or 0
        for name in ("acquire", "release")
    )

    recruit = f = Function("recruit", ["mailboxes", "job", "threads"])
    mailboxes, job, threads = f.arguments

    def post(helper: "Value") -> None:
        mailbox = Words(Words(mailboxes).address(helper * len(_MAILBOX)), _MAILBOX)
        with f.only_if(mailbox["lock"].compare("ne", 0)):
            runtime.add_user(job)
            unread = f.atomic("xchg", mailbox.address("job"), job)
            with f.only_if(unread.compare("eq", 0)):
                f.invoke(release, mailbox["lock"])
            with f.only_if(unread.compare("ne", 0)):
                f.invoke(runtime.code()["leave"], unread)

    f.each(threads - 1, post)
    f.finish()

    serve = f = Function("serve", ["mailbox"])
    mailbox = Words(f.arguments[0], _MAILBOX)

    def empty(looks: Sequence["Value"]) -> "Value":
        return (looks[0] > 0) & f.atomic_load(mailbox.address("job")).compare("eq", 0)

    def take(_: Sequence["Value"]) -> list["Value"]:
        f.repeat([mailbox.base.like(_LOOKS_BEFORE_SLEEP)], empty, lambda looks: [looks[0] - 1])
        f.invoke(acquire, mailbox["lock"], 1)
        job = f.atomic("xchg", mailbox.address("job"), 0)
        with f.only_if(job.compare("ne", 0)):
            f.invoke(runtime.code()["help"], job)
        return []

    f.repeat([], lambda _: mailbox.base.compare("ne", 0), take)
    return Code([recruit, serve.finish()])
