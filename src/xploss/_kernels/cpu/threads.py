"""The threads that help with NumPy calls. torch and XLA lend their own.

Each helper thread has a mailbox for one job, and sleeps on a lock while the mailbox is empty.
Helpers are started through CPython's C interface, which works on every platform, and never enter
the interpreter. So they stay real threads under gevent, and have no part in Python's shutdown.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence

from xploss._graph.nodes import NotFusableError
from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.ir import Function, Value, Words
from xploss._kernels.cpu.jit import Code
from xploss._locking import lock, once

Threads = Callable[[int], tuple[int, int, int]]
"""Takes the number of threads that a call could use. Returns the `start_helpers`, `context` and
`threads` fields of `runtime.CALL`."""

ALONE = (0, 0, 1)
"""What `Threads` gives for a call with no helper."""

_MOST_HELPERS = 255
_MAILBOX = ("job", "lock")
_Mailboxes = ctypes.c_int64 * len(_MAILBOX) * _MOST_HELPERS
_LOOKS_BEFORE_SLEEP = 8000
"""How many times an idle helper polls its mailbox before it sleeps. That takes some tens of
microseconds, which is long enough for the next launch of the same call to arrive."""


def _from_python(name: str, arguments: int) -> "ctypes._CFunctionType":
    """A function of CPython's C interface, whose arguments and result are all pointer-sized."""
    return ctypes.PYFUNCTYPE(*[ctypes.c_size_t] * (1 + arguments))((name, ctypes.pythonapi))


_allocate = _from_python("PyMem_RawCalloc", 2)
_new_lock = _from_python("PyThread_allocate_lock", 0)
_acquire = _from_python("PyThread_acquire_lock", 2)
_release = _from_python("PyThread_release_lock", 1)
_start_thread = _from_python("PyThread_start_new_thread", 2)


class _Pool:
    def __init__(self) -> None:
        # Never freed, since a helper still reads its mailbox while Python shuts down.
        self._mailboxes = _allocate(1, ctypes.sizeof(_Mailboxes))
        self._size = 0

    def __call__(self, wanted: int) -> tuple[int, int, int]:
        threads = min(wanted, openmp_limit(), available_cpus(), _MOST_HELPERS + 1)
        if threads == 1 or not (code := _code()):
            return ALONE
        if self._size < threads - 1:
            self._grow_to(threads - 1, code["serve"])
        return code["start_helpers"], self._mailboxes, threads

    def _grow_to(self, size: int, serve: int) -> None:
        """Starts helpers until there are `size` of them.

        If one fails to start, no work is lost, because the calling thread runs the chunks that are
        left.
        """
        with lock:
            while self._size < size:
                mailbox = _Mailboxes.from_address(self._mailboxes)[self._size]
                self._size += 1
                # The lock is held while the mailbox is empty. Posting a job releases it, and
                # releasing a lock that is not held would end the process.
                _acquire(wake := _new_lock(), 1)
                mailbox[_MAILBOX.index("lock")] = wake
                _start_thread(serve, ctypes.addressof(mailbox))


own_threads = _Pool()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=own_threads.__init__)  # type: ignore[misc]


def available_cpus() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def openmp_limit() -> int:
    """The number of threads that `OMP_NUM_THREADS` allows, or the number of CPUs if it is unset."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) if outermost.isdigit() else 0) or available_cpus()


@once
def _code() -> Code | None:
    acquire, release = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (_acquire, _release))

    start_helpers = f = Function("start_helpers", ["mailboxes", "job", "threads"])
    mailboxes, job, threads = f.arguments

    def post(helper: Value) -> None:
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

    def empty(looks: Sequence[Value]) -> Value:
        return (looks[0] > 0) & f.atomic_load(mailbox.address("job")).compare("eq", 0)

    def take(_: Sequence[Value]) -> list[Value]:
        f.repeat([mailbox.base.like(_LOOKS_BEFORE_SLEEP)], empty, lambda looks: [looks[0] - 1])
        f.invoke(acquire, mailbox["lock"], 1)
        job = f.atomic("xchg", mailbox.address("job"), 0)
        with f.only_if(job.compare("ne", 0)):
            f.invoke(runtime.code()["help"], job)
        return []

    f.repeat([], lambda _: mailbox.base.compare("ne", 0), take)
    try:
        return Code([start_helpers, serve.finish()])
    except NotFusableError:
        return None
