"""The native entry of every CPU executable, which runs its kernels and shares out their chunks.

`enter(table, call)` takes two addresses. The *table* lists the *launches*, one for each kernel to
run. It holds no address, so it means the same in any process. `call` points to the fields in
`CALL`, followed by the executable's arguments. Each field and argument is one 64-bit word.

A kernel is `kernel(block, chunk, worker)`, where `block` is the address of its arguments and a
*chunk* is a range of units. `worker` counts from 0, and no two threads that are in a call at the
same time have the same one, so it tells each thread which part of the scratch is its own.

Threads come from whichever library made the call, so that two pools never fight for the cores.
`start_helpers(context, job, threads)` has that library's threads call `work`. If it returns without
waiting for them, they must call `help` instead. The calling thread never waits for a helper to
start: it takes whatever chunks are left.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence

from xploss._kernels.cpu.ir import Function, Value, Words
from xploss._kernels.cpu.jit import Code
from xploss._locking import once

CALL = ("kernels", "start_helpers", "context", "threads")
"""The first fields of a call. `kernels` points to an array with the address of each launch's
kernel, and `threads` is the most threads that may be used."""

TABLE = ("words", "cells", "launches", "examples", "example_chunk", "example_threads")
"""The first fields of a table. `words` is the number of the executable's arguments.

Then come two numbers for each argument: its step in bytes from one example to the next, and its
size if huge pages are wanted for it, or else 0. Then come the launches.

An *example* is one repetition of the whole call, as under `vmap`. A *cell* is a scalar on the stack
that launches pass to each other. The first cell is the fault flag, and the result of `enter`.
"""

LAUNCH = ("arrays", "filled", "size", "chunks", "threads")
"""The first fields of a launch.

Then comes, for each of its `arrays`, the index of the argument or cell to pass for it, or −1 to
keep the value from the table. Then come `filled` words, which are copied to the start of the
kernel's argument block. That block has `size` words in all.
"""

_EXAMPLES = ("table", "call", "threads", "fault")
"""The argument block of the kernel that loops over examples."""

_JOB = ("users", "joined", "done", "kernel", "block", "chunks", "threads")
"""The fields of a *job*, a loop over chunks that threads share. A flag for each chunk follows,
which a thread sets to claim it. A job stays on the heap until its last user leaves, because a
helper may start long after the call has returned."""

_PATIENCE = 1 << 14
"""How many times the calling thread polls for the helpers' last chunks before it yields the CPU."""

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


@once
def code() -> Code:
    """The runtime. Its `work`, `help` and `leave` are for a `start_helpers` to call."""
    return Code([write() for write in _FUNCTIONS])


@once
def entry() -> Callable[[bytes, bytes], int]:
    """`enter`, which releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)(code()["enter"])


def add_user(job: Value) -> None:
    """Emits code that counts one more user of a job.

    A `start_helpers` must do this each time before it hands the job to `help`.
    """
    job.function.atomic("add", Words(job, _JOB).address("users"), 1)


def _enter() -> Function:
    f = Function("enter", ["table", "call"])
    table, call = Words(f.arguments[0], TABLE), Words(f.arguments[1], CALL)

    if sys.platform == "linux":

        def ask_for_huge_pages(word: Value) -> None:
            """Asks for huge pages for one argument, if the table wants them.

            With small pages, the page faults in a new result take longer than the kernel.
            """
            address, size = call.rest[word], table.rest[2 * word + 1]
            with f.only_if(size > 0):
                skipped = (0 - address) & (mmap.PAGESIZE - 1)
                f.invoke("madvise", address + skipped, size - skipped, mmap.MADV_HUGEPAGE)

        f.each(table["words"], ask_for_huge_pages)
    # Threads share either the examples or the chunks within each example, never both.
    threads = table["example_threads"].at_most(call["threads"])
    within = (threads > 1).select(1, call["threads"])
    block = Words(f.words([table.base, call.base, within, 0]).base, _EXAMPLES)
    chunks = (table["examples"] + table["example_chunk"] - 1) // table["example_chunk"]
    f.invoke("share", call.base, f.address_of("examples", 3), block.base, chunks, threads, 0)
    return f.finish(block["fault"])


def _examples() -> Function:
    """A kernel whose chunks are examples."""
    f = Function("examples", ["block", "chunk", "worker"])
    block, (chunk, worker) = Words(f.arguments[0], _EXAMPLES), f.arguments[1:]
    table, call = Words(block["table"], TABLE), Words(block["call"], CALL)
    count, cells = table["words"], table["cells"]
    words, stack = f.stack(count + cells), f.stack(cells)
    f.each(cells, lambda cell: words.put(count + cell, stack.address(cell)))
    first = chunk * table["example_chunk"]

    def launch(index: Value, at: Sequence[Value]) -> list[Value]:
        kernel = Words(call["kernels"])[index]
        return [f.invoke("launch", call.base, at[0], kernel, words.base, block["threads"], worker)]

    def run(example: Value) -> None:
        f.each(count, lambda i: words.put(i, call.rest[i] + (first + example) * table.rest[2 * i]))
        stack.put(0, 0)
        f.loop(0, table["launches"], [table.rest.address(2 * count)], launch)
        with f.only_if(stack[0].compare("ne", 0)):
            f.atomic("or", block.address("fault"), 1)

    f.each((table["examples"] - first).at_most(table["example_chunk"]), run)
    return f.finish()


def _launch() -> Function:
    """Runs one kernel on its chunks and then on its totals. Returns the next launch's address."""
    f = Function("launch", ["call", "launch", "kernel", "words", "threads", "worker"])
    call, at, kernel, words, threads, worker = f.arguments
    launch = Words(at, LAUNCH)
    block, filled = f.stack(launch["size"]), Words(launch.rest.address(launch["arrays"]))
    f.each(launch["filled"], lambda i: block.put(i, filled[i]))

    def place(array: Value) -> None:
        with f.only_if(launch.rest[array] >= 0):
            block.put(array, Words(words)[launch.rest[array]])

    f.each(launch["arrays"], place)
    chunks = launch["chunks"]
    f.invoke("share", call, kernel, block.base, chunks, launch["threads"].at_most(threads), worker)
    f.invoke(kernel, block.base, chunks, worker)
    return f.finish(filled.address(launch["filled"]))


def _share() -> Function:
    """Runs a kernel on every chunk, and waits for them all. Only worker 0 may ask for helpers."""
    f = Function("share", ["call", "kernel", "block", "chunks", "threads", "worker"])
    call, (kernel, block, chunks, threads, worker) = Words(f.arguments[0], CALL), f.arguments[1:]
    (address,) = f.when(
        threads > 1, [threads.like(0)], lambda _: [f.invoke("calloc", chunks + len(_JOB), 8)]
    )
    with f.only_if(address.compare("eq", 0)):
        f.each(chunks, lambda chunk: f.invoke(kernel, block, chunk, worker))
    with f.only_if(address.compare("ne", 0)):
        job = Words(address, _JOB)
        start: list[Value | int] = [1, 1, 0, kernel, block, chunks, threads]
        for name, value in zip(_JOB, start, strict=True):
            job.put(name, value)
        f.invoke(call["start_helpers"], call["context"], address, threads)
        f.invoke("work", address, 0, 1)

        def wait(looks: Sequence[Value]) -> list[Value]:
            with f.only_if(looks[0] > _PATIENCE):
                f.invoke(_YIELD)
            return [looks[0] + 1]

        f.repeat([chunks.like(0)], lambda _: f.atomic_load(job.address("done")) < chunks, wait)
        f.invoke("leave", address)
    return f.finish()


def _work() -> Function:
    """Runs each chunk that no thread has claimed, starting `worker / workers` of the way through.

    Threads start far apart, so that no two fault in the same page of a fresh result.
    """
    f = Function("work", ["job", "worker", "workers"])
    job, worker, workers = Words(f.arguments[0], _JOB), *f.arguments[1:]
    chunks = job["chunks"]
    first = worker * chunks // workers

    def try_chunk(offset: Value) -> None:
        chunk = (first + offset) % chunks
        claim = job.rest.address(chunk)
        with (
            f.only_if(f.atomic_load(claim).compare("eq", 0)),
            f.only_if(f.atomic("xchg", claim, 1).compare("eq", 0)),
        ):
            f.invoke(job["kernel"], job["block"], chunk, worker)
            f.atomic("add", job.address("done"), 1)

    f.each(chunks, try_chunk)
    return f.finish()


def _help() -> Function:
    f = Function("help", ["job"])
    job = Words(f.arguments[0], _JOB)
    f.invoke("work", job.base, f.atomic("add", job.address("joined"), 1), job["threads"])
    return f.finish(f.invoke("leave", job.base))


def _leave() -> Function:
    f = Function("leave", ["job"])
    job = Words(f.arguments[0], _JOB)
    with f.only_if(f.atomic("add", job.address("users"), -1).compare("eq", 1)):
        f.invoke("free", job.base)
    return f.finish()


_FUNCTIONS = (_enter, _examples, _launch, _share, _work, _help, _leave)
